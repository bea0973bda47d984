#include "threads.h"

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

namespace stackwise {
namespace {

// The tasks of one call. Each worker starts on a share of its own, and then takes from the others'.
// It thus tends to get the same rows in one kernel after another, and finds them in its cache.
class Job {
 public:
  Job(Index n_tasks, Index n_workers, const std::function<void(Index)>& task)
      : task_(task), n_left_(n_tasks), shares_(n_workers) {
    for (Index i = 0; i < n_workers; ++i) {
      shares_[i].next = i * n_tasks / n_workers;
      shares_[i].end = (i + 1) * n_tasks / n_workers;
    }
  }

  // A helper may come after the call has returned. It then finds no task, and leaves `task_` be.
  void work(Index worker) {
    for (std::size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(worker + turn) % shares_.size()];
      for (Index i; (i = share.next++) < share.end; --n_left_) task_(i);
    }
  }

  bool is_done() const { return n_left_ == 0; }

 private:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

  const std::function<void(Index)>& task_;
  std::atomic<Index> n_left_;
  std::vector<Share> shares_;
};

}  // namespace

void Threads::run(Index n_tasks, Index cost, const std::function<void(Index)>& task) const {
  const Index n_workers = std::min({count, n_tasks, cost / kCostPerThread});
  if (n_workers <= 1) {
    for (Index i = 0; i < n_tasks; ++i) task(i);
    return;
  }
  const auto job = std::make_shared<Job>(n_tasks, n_workers, task);
  for (Index worker = 1; worker < n_workers; ++worker) {
    schedule([job, worker] { job->work(worker); });
  }
  job->work(0);
  while (!job->is_done()) std::this_thread::yield();
}

float* scratch(Index size) {
  thread_local std::vector<CacheLine> lines;
  lines.resize(std::max<Index>(lines.size(), size / 16 + 1));
  return lines.data()->numbers;
}

}  // namespace stackwise
