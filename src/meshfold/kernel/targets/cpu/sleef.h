// The functions that math.h lacks come from SLEEF, which PyTorch's library holds. The C library takes one number a call.
extern "C" void* dlopen(const char* file, int mode);
extern "C" void* dlsym(void* library, const char* name);

#if defined(__AVX512F__)
#define SLEEF_NAME(name, accuracy, type) "Sleef_" name type(16, 8) "_" accuracy
constexpr int SLEEF_BYTES = 64;
#elif defined(__AVX2__)
#define SLEEF_NAME(name, accuracy, type) "Sleef_" name type(8, 4) "_" accuracy
constexpr int SLEEF_BYTES = 32;
#else
#define SLEEF_NAME(name, accuracy, type) "Sleef_" name type(4, 2) "_" accuracy
constexpr int SLEEF_BYTES = 16;
#endif
#define OF_f32(floats, doubles) "f" #floats
#define OF_f64(floats, doubles) "d" #doubles

// Null where PyTorch's library has another name, or keeps the function to itself.
static void* in_pytorch(const char* name) {
  constexpr int lazily = 1, only_if_loaded = 4;
  void* const library = dlopen("libtorch_cpu.so", lazily | only_if_loaded);
  return library ? dlsym(library, name) : nullptr;
}

template <class T> using SleefVector = Vector<T, SLEEF_BYTES / sizeof(T)>;
template <class To, class Ignored> using Each = To;

// Scalars and vectors of any length take the same function, so that a value has the same bits in every pass.
// SLEEF overflows too early for some large arguments, so `exact` gives the results that are not finite.
template <class F, class V, class... Rest> INLINE V by_sleef(void* address, F exact, V x, Rest... rest) {
  using T = Element<V>;
  using Wide = SleefVector<T>;
  constexpr int bytes = sizeof(V) < sizeof(Wide) ? sizeof(V) : sizeof(Wide);
  if (!address) {
    if constexpr (is_vector<V>) return lane_by_lane(exact, x, rest...);
    else return exact(x, rest...);
  }
  const auto function = reinterpret_cast<Wide (*)(Wide, Each<Wide, Rest>...)>(address);
  V y;
  for (int start = 0; start < int(sizeof(V)); start += bytes) {
    const auto piece = [start](const V& whole) {
      Wide wide = filled<Wide>(1);
      __builtin_memcpy(&wide, reinterpret_cast<const char*>(&whole) + start, bytes);
      return wide;
    };
    const Wide found = function(piece(x), piece(V(rest))...);
    __builtin_memcpy(reinterpret_cast<char*>(&y) + start, &found, bytes);
  }
  if constexpr (is_vector<V>) {
    const auto is_far = y - y != 0;
    if (__builtin_expect(across_lanes(is_far, [](auto a, auto b) { return a | b; }) != 0, false))
      for (int lane = 0; lane < Traits<V>::lanes; ++lane)
        if (is_far[lane]) y[lane] = exact(x[lane], rest[lane]...);
    return y;
  } else {
    return y - y != 0 ? exact(x, rest...) : y;
  }
}
