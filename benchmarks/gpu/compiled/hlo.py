"""Reading optimized HLO for a card: which kernels run, and what each reads from memory and writes to it."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_VIEWS = ("bitcast", "reshape")
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier")
_PARTIAL_READS, _UPDATES = ("slice", "dynamic-slice", "gather"), {"scatter": 2, "dynamic-update-slice": 1}


class Instruction(NamedTuple):
    name: str
    opcode: str
    elements: int
    size: int
    """In bytes."""
    operands: list["Instruction"]
    bodies: list[list["Instruction"]]
    number: int
    """A parameter's."""

    def source(self) -> "Instruction":
        return self.operands[0].source() if self.opcode in _VIEWS else self


class Traffic(NamedTuple):
    kernels: int
    loops: int
    """And branches. The card waits for the host at each turn. All other figures count one turn."""
    moved: int
    """Bytes. A kernel is taken to read each of its operands once, but of the pool only what is in use."""
    rewritten: int
    """Bytes of weight matrices or of the cache that a kernel only writes out again, widened or not."""


def parse(hlo: str) -> list[Instruction]:
    """The entry computation."""
    computations: dict[str, list[Instruction]] = {}
    known: dict[str, Instruction] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, rest = found.groups("")
            arrays = [
                (math.prod(map(int, filter(None, sizes.split(",")))), kind) for kind, sizes in _ARRAY.findall(shape)
            ]
            called = re.findall(r"(?:calls|body|condition)=%([\w.-]+)", rest)
            called += re.findall(r"%([\w.-]+)", "".join(re.findall(r"branch_computations=\{.*?\}", rest)))
            known[name] = Instruction(
                name,
                opcode,
                sum(count for count, _ in arrays),
                sum(count * int(re.sub(r"\D", "", kind) or 8) // 8 for count, kind in arrays),
                [known[one] for one in re.findall(r"%([\w.-]+)", operands)],
                [computations[one] for one in called],
                int(operands) if opcode == "parameter" else -1,
            )
            current.append(known[name])
    return computations["ENTRY"]


def traffic(hlo: str, weights: set[tuple[int, int]], pool_elements: int, cache_bytes: int) -> Traffic:
    """`weights` has the elements and bytes of each stored matrix. `cache_bytes` of the pool are in use."""

    def is_matrix(one: Instruction) -> bool:
        holder = one.operands[0] if one.opcode == "get-tuple-element" else one  # A loop's state is a tuple.
        return holder.opcode == "parameter" and (one.elements, one.size) in weights

    kernels = loops = moved = rewritten = 0
    attends = False
    for one in _everything_run(parse(hlo)):
        if one.opcode in ("while", "conditional"):
            loops += 1
            continue
        reads, written = _reads(one), _written(one)
        if one.opcode == "custom-call":
            attends |= any(operand.elements == pool_elements for operand, _ in reads)
            reads = [(operand, size) for operand, size in reads if operand.elements != pool_elements]
        copies = [
            operand
            for operand, size in reads
            if (is_matrix(operand) and size == operand.size) or (operand.elements == pool_elements and size)
        ]
        kernels, moved = kernels + 1, moved + written + sum(size for _, size in reads)
        rewritten += written if copies and not _multiplies(one) else 0
    return Traffic(kernels, loops, moved + cache_bytes * attends, rewritten)


def _everything_run(computation: list[Instruction]) -> Iterator[Instruction]:
    for one in computation:
        if one.opcode not in (*_NO_KERNEL, "call"):
            yield one
        if one.opcode in ("while", "conditional", "call"):
            for body in one.bodies:
                yield from _everything_run(body)


def _multiplies(one: Instruction) -> bool:
    return one.opcode in ("dot", "reduce", "custom-call") or any(
        _multiplies(inner) for body in one.bodies for inner in body
    )


def _reads(kernel: Instruction) -> list[tuple[Instruction, int]]:
    """Each operand, and the bytes of it that are read: less than all if it is only sliced, or updated in place."""
    if kernel.opcode != "fusion":
        return [(operand.source(), operand.size) for operand in kernel.operands]
    sizes: dict[int, int] = collections.defaultdict(int)
    for user in kernel.bodies[0]:
        for place, operand in enumerate(() if user.opcode in _VIEWS else user.operands):
            if (parameter := operand.source()).opcode == "parameter":
                is_partial = place == 0 and user.opcode in _PARTIAL_READS
                is_updated = place == 0 and user.opcode in _UPDATES
                sizes[parameter.number] += 0 if is_updated else user.size if is_partial else parameter.size
    return [(operand.source(), min(sizes[place], operand.size)) for place, operand in enumerate(kernel.operands)]


def _written(kernel: Instruction) -> int:
    if kernel.opcode != "fusion":
        return kernel.size
    root = kernel.bodies[0][-1]
    results = [one.source() for one in (root.operands if root.opcode == "tuple" else [root])]
    return sum(one.operands[_UPDATES[one.opcode]].size if one.opcode in _UPDATES else one.size for one in results)
