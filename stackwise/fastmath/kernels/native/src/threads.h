// Shares numbered tasks among threads.
//
// No result depends on which thread runs a task, or on how many there are: tasks write to separate
// places, and partial sums have fixed bounds and are added in a fixed order.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"

namespace stackwise {

struct Threads {
  Index count;
  std::function<void(std::function<void()>)> schedule;  // Has some thread call a function.

  // Calls `task(i)` for each i below `n_tasks`. `cost` estimates their multiplications in all.
  //
  // The caller works too, and waits only for tasks that have begun, so a busy pool cannot block it.
  void run(Index n_tasks, Index cost, const std::function<void(Index)>& task) const {
    const Index n_helpers = std::min({count, n_tasks, cost / kCostPerThread}) - 1;
    if (n_helpers <= 0) {
      for (Index i = 0; i < n_tasks; ++i) task(i);
      return;
    }
    // A helper may start after this call has returned. It then finds no task left.
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, n_tasks, task = &task] {
      for (Index i; (i = progress->n_begun++) < n_tasks; ++progress->n_done) (*task)(i);
    };
    for (Index i = 0; i < n_helpers; ++i) schedule(work);
    work();
    while (progress->n_done < n_tasks) std::this_thread::yield();
  }

  // Calls `task(begin, end)` for each range of `step` items. One item costs `cost_of_one`.
  template <class Task>
  void run_ranges(Index n_items, Index step, Index cost_of_one, const Task& task) const {
    run(divide_up(n_items, step), n_items * cost_of_one,
        [&](Index i) { task(i * step, std::min(n_items, (i + 1) * step)); });
  }

  static constexpr Index kCostPerThread = 1 << 19;  // Less is done before a thread would wake.

 private:
  struct Progress {
    std::atomic<Index> n_begun{0}, n_done{0};
  };
};

// Returns room for `size` floats, aligned for vectors. It is valid until the thread's next call.
inline float* scratch(Index size) {
  struct alignas(64) CacheLine {
    float numbers[16];
  };
  thread_local std::vector<CacheLine> lines;
  lines.resize(std::max<Index>(lines.size(), size / 16 + 1));
  return lines.data()->numbers;
}

}  // namespace stackwise
