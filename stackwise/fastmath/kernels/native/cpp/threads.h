// Shares numbered tasks among threads.
//
// No result depends on which thread runs a task, or on how many there are: tasks write to separate
// places, and partial sums have fixed bounds and are added in a fixed order.
#pragma once

#include <functional>

#include "vectors.h"

namespace stackwise {

struct Threads {
  Index count;
  std::function<void(std::function<void()>)> schedule;  // Has some thread call a function.

  // Calls `task(i)` for each i below `n_tasks`. `cost` estimates their multiplications in all.
  //
  // The caller works too, and waits only for tasks that have begun, so a busy pool cannot block it.
  void run(Index n_tasks, Index cost, const std::function<void(Index)>& task) const;

  // Calls `task(begin, end)` for each range of `step` items. One item costs `cost_of_one`.
  template <class Task>
  void run_ranges(Index n_items, Index step, Index cost_of_one, const Task& task) const {
    run(divide_up(n_items, step), n_items * cost_of_one,
        [&](Index i) { task(i * step, std::min(n_items, (i + 1) * step)); });
  }

  static constexpr Index kCostPerThread = 1 << 18;  // Less is not worth handing over.
};

// Returns room for `size` floats, aligned for vectors. It is valid until the thread's next call.
float* scratch(Index size);

}  // namespace stackwise
