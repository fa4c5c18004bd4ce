// Threads and scratch memory. `launcher` runs a function on PyTorch's own OpenMP team, so that two pools
// do not fight for the cores, and so that the compiler needs no OpenMP support.
using Launcher = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
struct Team { int threads; Launcher launcher; };

// Calls body(begin, end, team) on ranges that cover [0, count). A short loop leaves the team to a nested one.
template <class Body> INLINE void parallel_for(Team team, i64 count, bool nested, const Body& body) {
  struct Job {
    const Body& body;
    i64 count, step, next;
    __attribute__((noinline)) void run(i64 begin, i64 end, Team team) const { const Body own = body; own(begin, end, team); }
  } job{body, count, 0, 0};
  if (team.threads < 2 || count < 2 || (nested && count < team.threads && count < 8)) return job.run(0, count, team);
  job.step = ceil_div(count, 8LL * team.threads);
  team.launcher([](void* data) {
    Job& job = *static_cast<Job*>(data);
    for (i64 begin; (begin = __atomic_fetch_add(&job.next, job.step, __ATOMIC_RELAXED)) < job.count;)
      job.run(begin, min(begin + job.step, job.count), Team{1, nullptr});
    finish_streaming();
  }, &job, team.threads, 0);
}

// Aligned to a cache line, or each vector in it would lie across two.
template <class T> struct Scratch {
  static constexpr i64 on_stack = 1024, line = 64;
  alignas(line) T local[on_stack];
  void* taken = nullptr;
  T* data = local;
  explicit Scratch(i64 size) {
    if (size <= on_stack) return;
    if (!(taken = __builtin_malloc(size * sizeof(T) + line))) __builtin_trap();
    data = reinterpret_cast<T*>((reinterpret_cast<u64>(taken) + line) & -line);
  }
  ~Scratch() { if (taken) __builtin_free(taken); }
};
