"""The scheduler and the allocator, driven by random arrivals and cancels, with a toy in the model's place.

The toy stores in each slot a hash of all that its token could see, and chooses the next token by that. So a page that
is lost, shared wrongly or written twice changes a text, which is compared with the same rule run on plain lists.
"""

import collections
import random
import zlib
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxformers.decoding.beams import extend_beams
from jaxformers.decoding.endings import append
from jaxformers.decoding.lookahead import Unsampled, looks_ahead
from jaxformers.decoding.options import Options
from jaxformers.decoding.page_allocator import PageAllocator
from jaxformers.decoding.page_tables import PageTables
from jaxformers.decoding.requests import Job
from jaxformers.decoding.sampler import Choice
from jaxformers.decoding.scheduler import Limits, Scheduler
from jaxformers.decoding.state_slots import StateSlots

SIZE, LONGEST, END = 4, 64, 0


def digest(*parts):
    return zlib.crc32(repr(parts).encode())


def stored(job, source, token, seen):
    return digest(job.cache_salt, job.editor, source, token, seen)


def choice_after(content, sample, beams):
    rng = random.Random(digest(content, sample))
    count = 1 if beams == 1 else 2 * beams
    scores = sorted((-rng.randrange(1, 2**14) / 2**10 for _ in range(count)), reverse=True)  # Their sums are exact.
    return Choice(rng.sample(range(12), count), scores, scores, scores, {})


def horizon(prompt_length, length):
    return 10 + (max(prompt_length, length) > 10)


def contents_alone(request, tokens, window, turns=False):
    contents, source = (
        [],
        [(request.job.cache_salt, request.job.editor, at, request.source) for at in range(len(request.source))],
    )
    turn = horizon(len(request.prompt), len(tokens)) if turns else 0
    for index, token in enumerate(tokens):
        contents.append(stored(request.job, source, (token, turn), contents[max(index - window + 1, 0) :]))
    return contents


def result_alone(request, window, turns):
    """Greedy search, or beam search with no end token."""
    options, beams = request.job.options, [(0, request.prompt)]
    if request.job.scores_prompts:
        return [
            choice_after(content, 0, 1).logprobs[0]
            for content in contents_alone(request, request.prompt[:-1], window, turns)
        ]
    while len(beams[0][1]) < request.limit:
        children = []
        for score, tokens in beams:
            choice = choice_after(contents_alone(request, tokens, window, turns)[-1], request.sample, options.num_beams)
            children += [(score + own, [*tokens, token]) for token, own in zip(choice.ids, choice.scores, strict=True)]
        beams = sorted(children, key=lambda child: -child[0])[: options.num_beams]
        if beams[0][1][-1] in options.eos_token_id:
            break
    return beams[0][1][len(request.prompt) :]


class Toy:
    def __init__(self, pages, enough, window, tokens=8, sequences=4, looks_ahead=False, slots=0, turns=False):
        self.allocator, self.window = PageAllocator(pages, enough), window or LONGEST
        self.states, self.held_states, self.turns = (
            StateSlots(PageAllocator(slots, slots // 2)) if slots else None,
            {},
            turns,
        )
        tables = PageTables(self.allocator, SIZE, window, tokens, self.states, *[horizon] * turns)
        self.scheduler = Scheduler(tables, Limits(tokens, sequences, 2 * LONGEST // SIZE + 8, pages, 20))
        self.memory = collections.defaultdict(lambda: [None] * SIZE)
        self.jobs, self.steps, self.computed, self.preemptions = [], 0, 0, 0
        self.looks_ahead, self.unsampled, self.drawn = looks_ahead, Unsampled(None, [], []), []

    def add(self, prompts, start=None, job=None, **options):
        job = Job(Options(**options), **job or {})
        for prompt in prompts:
            job.add(SimpleNamespace(decoder_start_token_id=start, max_length=LONGEST), prompt)
        fits = all(self.scheduler.tables.peak_pages(one, one.limit) <= self.allocator.count for one in job.requests)
        fits &= not self.states or 2 * job.options.num_beams <= self.states.allocator.count
        for request in job.requests if fits else ():
            if request.results is None:
                self.scheduler.add(request)
        self.jobs += [job] * fits
        return job

    def cancel(self, job):
        self.scheduler.remove(job)
        self.jobs.remove(job)
        job.is_over = True

    def step(self):
        groups = [[job] for job in self.jobs if job.editor] + [[job for job in self.jobs if not job.editor]]
        self.steps, before = self.steps + 1, list(self.scheduler.running)
        self.unsampled.await_tokens()
        plan = self.scheduler.plan(groups[self.steps % len(groups)])
        self.preemptions += sum(request not in self.scheduler.running for request in before)
        self.check_limits(plan)
        for request in plan.sources:
            for at in range(len(request.source)):
                content = (request.job.cache_salt, request.job.editor, at, request.source)
                self.memory[request.source_pages[at // SIZE]][at % SIZE] = content
        for page, copy in plan.copies:
            self.memory[copy] = list(self.memory[page])
        choices = [(chunk, choice) for chunk in plan.chunks for choice in self.compute(chunk, plan)]
        self.settle()
        chunks, self.drawn = [chunk for chunk, _ in choices], [choice for _, choice in choices]
        self.unsampled = Unsampled(None, [(chunk, None) for chunk in chunks], chunks)
        if not (self.looks_ahead and looks_ahead(plan.chunks, has_loop=False)):
            self.settle()
        self.check_pages()
        return plan

    def settle(self):
        choices = [
            (owner[0], choice) for owner, choice in zip(self.unsampled.owners(), self.drawn, strict=True) if owner
        ]
        self.unsampled, self.drawn = Unsampled(None, [], []), []
        for (request, sequence, *_), choice in choices:
            sequence.awaited = None
            if request.job.options.num_beams == 1:
                append(request, sequence, choice)
            else:
                sequence.candidates = choice
                if all(beam.candidates for beam in request.sequences):
                    extend_beams(request, self.scheduler.tables)
            if request.results is not None:
                self.scheduler.finish(request)

    def compute(self, chunk, plan):
        request, sequence, start, end, sampled, _ = chunk
        source = [self.memory[request.source_pages[at // SIZE]][at % SIZE] for at in range(len(request.source))]
        self.computed += end - start
        if self.states:
            self.advance_state(chunk, plan)
        for index in range(start, end):
            page = sequence.pages[index // SIZE]
            # Others may hold a page only if this step fills it, and they never write to it.
            assert not self.allocator.is_shared(page) or end >= (index // SIZE + 1) * SIZE
            assert sum(page in other.sequence.pages[other.start // SIZE :] for other in plan.chunks) == 1
            seen = [
                self.memory[sequence.pages[at // SIZE]][at % SIZE]
                for at in range(max(index - self.window + 1, 0), index)
            ]
            token = sequence.tokens[index] if index < len(sequence.tokens) else self.drawn[sequence.awaited].ids[0]
            content = self.memory[page][index % SIZE] = stored(request.job, source, (token, sequence.horizon), seen)
            if index >= end - sampled:
                yield choice_after(content, request.sample, request.job.options.num_beams)

    def advance_state(self, chunk, plan):
        """A state is the text that it has seen, which must be all that comes before the chunk."""
        request, sequence, start, end, *_ = chunk
        owner, state = (request.job.cache_salt, request.job.editor, sequence.horizon), sequence.state
        text = [*sequence.tokens, *([] if sequence.awaited is None else self.drawn[sequence.awaited].ids[:1])]
        assert (self.held_states[state.read] if state.read >= 0 else (owner, [])) == (owner, text[:start])
        others = [one.sequence.state for one in plan.chunks if one is not chunk]
        assert end - 1 in state.written and all(start <= index < end for index in state.written)
        for index, slot in state.written.items():
            assert not any(slot == other.read or slot in other.written.values() for other in others)
            self.held_states[slot] = (owner, text[: index + 1])

    def check_limits(self, plan):
        limits, is_edited = self.scheduler.limits, any(chunk.request.job.editor for chunk in plan.chunks)
        assert sum(chunk.sampled for chunk in plan.chunks) <= limits.sequences and len(plan.copies) <= limits.sequences
        if is_edited:
            are_prompts = all((chunk.start, chunk.end) == (0, len(chunk.request.prompt)) for chunk in plan.chunks)
            assert are_prompts or all(0 < chunk.start == chunk.end - 1 for chunk in plan.chunks)
        else:
            assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= limits.tokens
            assert sum(len(chunk.sequence.pages) for chunk in plan.chunks) <= limits.entries

    def check_pages(self):
        running, allocator = self.scheduler.running, self.allocator
        tables = [one.source_pages for one in running] + [beam.pages for one in running for beam in one.sequences]
        held = collections.Counter(page for table in tables for page in table if page >= 0)
        assert held == allocator._holders
        assert sorted([*held, *allocator._kept, *allocator._free]) == list(range(allocator.touched))

    def finish(self):
        for _ in range(5000):
            for job in [job for job in self.jobs if all(request.results for request in job.requests)]:
                for request in job.requests:
                    found = request.results[0]
                    found = [entry.logprob for entry in found.logprobs] if job.scores_prompts else found.token_ids
                    assert found == result_alone(request, self.window, self.turns)
                self.cancel(job)
            if not self.jobs:
                return
            self.step()
        raise AssertionError("A request starved.")


def random_job(toy, rng, start):
    """Prompts of two kinds of token begin alike often."""
    prompts = [rng.choices([1, 2], [9, 1], k=rng.randint(1, 30)) for _ in range(rng.randint(1, 3))]
    job = {"cache_salt": rng.choice(["", "", "a"]), "editor": rng.choice([None] * 6 + ["edit", "other edit"])}
    options = rng.choice(
        [{"eos_token_id": (END,)}, {"do_sample": True, "num_return_sequences": 3}, {"num_beams": rng.randint(2, 6)}, {}]
    )
    if start is None and rng.random() < 0.1:
        job, options = {"scores_prompts": True}, {"logprobs": 0}
    toy.add(prompts, start, job, max_new_tokens=rng.randint(1, 14), **options)


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.integers(6, 40), st.sampled_from([None, 3, 9]), st.sampled_from([None, None, 7]))
def test_each_result_is_the_lone_one_and_no_page_leaks(seed, pages, window, start):
    rng = random.Random(seed)
    toy = Toy(pages, rng.randint(1, pages), window, looks_ahead=rng.random() < 0.5)
    for _ in range(40):
        if rng.random() < 0.25:
            random_job(toy, rng, start)
        if toy.jobs and rng.random() < 0.05:
            toy.cancel(rng.choice(toy.jobs))
        toy.step()
    toy.finish()
    assert toy.allocator.held == 0


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(12, 40), st.sampled_from([0, 2, 5, 12, 30]), st.booleans())
def test_so_it_is_with_states_and_with_positions_that_follow_the_length(seed, pages, slots, turns):
    rng = random.Random(seed)
    toy = Toy(pages, rng.randint(1, pages), None, looks_ahead=rng.random() < 0.5, slots=slots, turns=turns)
    for _ in range(40):
        if rng.random() < 0.25:
            random_job(toy, rng, None)
        if toy.jobs and rng.random() < 0.05:
            toy.cancel(rng.choice(toy.jobs))
        toy.step()
    toy.finish()
    toy.step()
    assert toy.allocator.held == 0 and (not slots or toy.states.allocator.held == 0)


def test_states_are_saved_for_samples_for_the_next_turn_and_where_prompts_part():
    toy, system, counts = Toy(64, 64, None, slots=30), list(range(1, 14)), []
    for prompt, samples in (
        ([*system, *[1] * 9], 4),
        ([*system, *[1] * 12], 1),
        ([*system, 2, 2, 2, 2], 1),
        ([*system, 3], 1),
    ):
        toy.computed = 0
        toy.add([prompt], max_new_tokens=1, do_sample=True, num_return_sequences=samples)
        toy.finish()
        counts.append(toy.computed)
    assert counts == [20 + 4 * 2, 5, 17, 2]


def test_texts_that_outgrow_the_pages_are_preempted_and_go_on():
    toy = Toy(12, 12, None)
    toy.add([[token] * 6 for token in range(1, 5)], max_new_tokens=30)
    toy.finish()
    assert toy.preemptions >= 3


def test_an_edited_search_that_is_preempted_at_each_start_does_not_starve_an_older_one():
    toy = Toy(16, 16, None)
    toy.add([[1] * 29, [2] * 10], job={"editor": "edit"}, max_new_tokens=14, num_beams=2)
    toy.finish()
    assert toy.preemptions


def test_a_stream_of_short_prompts_starves_neither_a_long_one_nor_one_that_waits_for_room():
    toy = Toy(16, 16, None)
    jobs = [toy.add([[token] * 50], max_new_tokens=2) for token in (3, 4)]
    for number in range(150):
        toy.add([[5 + number] * 7], max_new_tokens=1)
        toy.step()
    assert all(job.requests[0].results for job in jobs)


def test_a_list_whose_requests_fit_only_one_at_a_time_lets_another_caller_in():
    toy = Toy(64, 64, None)
    many, other = toy.add([[1, 2]] * 9, max_new_tokens=3, num_beams=4), toy.add([[3]], max_new_tokens=1)
    while other.requests[0].results is None:
        toy.step()
    assert sum(request.results is not None for request in many.requests) == 1


def test_samples_and_later_prompts_share_full_pages_but_not_across_salts():
    toy, prompt, counts = Toy(64, 64, None), list(range(1, 23)), []
    for salt, samples in (("", 4), ("", 1), ("a", 1), ("a", 1)):
        toy.computed = 0
        toy.add([prompt], None, {"cache_salt": salt}, max_new_tokens=1, do_sample=True, num_return_sequences=samples)
        toy.finish()
        counts.append(toy.computed)
    assert counts == [20 + 4 * 2, 2, 22, 2]


def test_beams_hold_their_prompt_once():
    toy = Toy(64, 64, None)
    toy.add([[1] * 40], max_new_tokens=4, num_beams=4)
    toy.finish()
    assert toy.allocator.touched <= 10 + 4


def test_a_window_gives_pages_back():
    toy = Toy(5, 5, 5)
    assert toy.add([[1, 2] * 20], max_new_tokens=24) in toy.jobs
    toy.finish()


def test_beside_a_decoding_caller_prefill_takes_small_steps_that_shrink_with_its_length():
    toy = Toy(64, 64, None, tokens=80)
    toy.add([[1]], max_new_tokens=60)
    toy.step()
    toy.add([[2] * 60], max_new_tokens=1)
    plans = [[chunk.end - chunk.start for chunk in toy.step().chunks] for _ in range(4)]
    assert plans == [[1, 12], [1, 7], [1, 6], [1, 5]]  # An allowance of 80 / 10 + 4, at 1 + index / 20 a token.


def test_more_prefixes_are_kept_only_for_callers_who_come_back_to_them():
    def found_and_touched(prompts):
        allocator, found = PageAllocator(100, enough=4, most_kept=10), []
        for prompt in prompts:
            contents = [f"{prompt}{place}".encode() for place in range(3)]
            found.append(None not in map(allocator.find, contents))
            if not found[-1]:
                pages = [allocator.allocate() for _ in contents]
                for page, content in zip(pages, contents, strict=True):
                    allocator.register(page, content)
                allocator.release(pages)
        return found, allocator.touched

    assert found_and_touched("abcdefgh") == ([False] * 8, 4)
    found, touched = found_and_touched("ab" * 6)
    assert found[-4:] == [True] * 4 and touched <= 10
    assert found_and_touched("abcde" * 9)[1] <= 10
