// Attention that computes only what the mask lets queries see, so packed rows and an empty cache cost nothing.
// This file cuts the work into tasks.
#pragma once

#include "attend_block.h"
#include "attend_one.h"

namespace jaxformers {
namespace {

// Consecutive blocks that share one copy of each head's keys.
struct Run {
  int64_t block, block_end, key, key_end;
};

// Returns how many runs there are. A run holds no keys that none of its blocks sees, but for small gaps.
int64_t plan_runs(const QueryBlock* blocks, int64_t count, Run* runs) {
  constexpr int64_t kMostBlocks = 32, kEnoughKeys = 96;
  int64_t made = 0;
  for (int64_t index = 0; index < count; ++index) {
    const QueryBlock& block = blocks[index];
    if (made) {
      Run& run = runs[made - 1];
      const bool is_blind = block.key == block.key_end;
      const bool overlaps = block.key < run.key_end && run.key < block.key_end;
      const bool follows = run.key <= block.key && block.key <= run.key_end + kLanes && run.key_end - run.key < kEnoughKeys;
      if (is_blind || (index - run.block < kMostBlocks && (overlaps || follows))) {
        run.block_end = index + 1;
        if (!is_blind) run.key = min(run.key, block.key), run.key_end = max(run.key_end, block.key_end);
        continue;
      }
    }
    runs[made++] = {index, index + 1, block.key, block.key_end};
  }
  return made;
}

template <typename Element>
void attend_runs(const Attention& a, const QueryBlock* blocks, const Run* runs, int64_t count, int64_t work,
                 const Workers& workers) {
  // A task has whole key heads if that makes enough tasks, and otherwise a share of the pairs of a head and a block.
  const int64_t parts = a.kv_heads * count >= 4 * workers.count() ? a.kv_heads : 2 * workers.count();
  parallel(workers, count * parts, work, [&](int64_t task) {
    const Run& run = runs[task / parts];
    const int64_t size = run.block_end - run.block, keys = run.key_end - run.key, part = task % parts;
    const int64_t first = part * size * a.heads / parts, end = (part + 1) * size * a.heads / parts;
    char* scratch = static_cast<char*>(workers.scratch(copy_bytes(a, keys) + block_bytes(a)));
    HeadKeys<Element> own;
    for (int64_t pair = first; pair < end; ++pair) {
      if (pair == first || pair % (size * a.heads / a.kv_heads) == 0)
        own = copied(a, pair / size, run.key, keys, reinterpret_cast<Element*>(scratch));
      attend_block(a, blocks[run.block + pair % size], pair / size, own, scratch + copy_bytes(a, keys));
    }
  });
}

void attention(const Attention& a, const Workers& workers) {
  const int64_t work = a.batch * a.queries * a.keys * a.heads * a.depth;
  // Each part of the work is split among groups of heads, until every thread has `tasks_each`.
  auto by_heads = [&](int64_t parts, int64_t tasks_each, auto body) {
    const int64_t groups = min(a.heads, ceil_div(tasks_each * workers.count(), parts));
    parallel(workers, parts * groups, work, [&](int64_t task) {
      body(task / groups, task % groups * a.heads / groups, (task % groups + 1) * a.heads / groups);
    });
  };
  if (a.queries <= kLanes / 2)
    return by_heads(a.batch, 1, [&](int64_t line, int64_t head, int64_t head_end) {
      for (int64_t query = 0; query < a.queries; ++query) attend_one(a, line * a.queries + query, head, head_end, workers);
    });

  const int64_t most = a.batch * a.queries;
  auto* blocks = static_cast<QueryBlock*>(workers.scratch(most * (sizeof(QueryBlock) + sizeof(Run)), Workers::kForAllTasks));
  Run* runs = reinterpret_cast<Run*>(blocks + most);
  // With few keys, making pairs takes longer than they save.
  if constexpr (kHasDot2)
    if (a.coarse && a.keys > 32) {
      const int64_t count = plan_blocks(a, kWidest<Pair> * kLanes, blocks);
      return attend_runs<Pair>(a, blocks, runs, plan_runs(blocks, count, runs), work, workers);
    }

  const int64_t count = plan_blocks(a, kWidest<float> * kLanes, blocks);
  int64_t keys_seen = 0;
  for (int64_t index = 0; index < count; ++index) keys_seen += blocks[index].key_end - blocks[index].key;
  // A copy is repaid by many keys a block, and by many queries or heads that share it.
  if (keys_seen >= 128 * count && (a.queries > 64 || a.heads > a.kv_heads))
    return attend_runs<float>(a, blocks, runs, plan_runs(blocks, count, runs), work, workers);
  by_heads(count, 8, [&](int64_t index, int64_t head, int64_t head_end) {
    for (; head < head_end; ++head) attend_block(a, blocks[index], head, in_place(a, head), workers.scratch(block_bytes(a)));
  });
}

}  // namespace
}  // namespace jaxformers
