// Elementary functions on scalars and vectors, with PyTorch's handling of NaN and infinity.
INLINE f64 infinity() { return __builtin_inf(); }
INLINE f64 not_a_number() { return __builtin_nan(""); }

// `picked` already is `a` wherever either is NaN; all ones is a NaN too.
template <class V> INLINE V nan_if_nan(V picked, V b) {
  if constexpr (!is_float<V>) return picked;
  else if constexpr (is_vector<V>) return reinterpret<V>(reinterpret<Bits<V>>(picked) | reinterpret<Bits<V>>(b != b));
  else return b != b ? b : picked;
}
template <class V> INLINE V max(V a, V b) { return nan_if_nan(V(b > a ? b : a), b); }
template <class V> INLINE V min(V a, V b) { return nan_if_nan(V(b < a ? b : a), b); }

template <class V> INLINE V abs(V x) {
  if constexpr (is_float<V>) return reinterpret<V>(reinterpret<Bits<V>>(x) & ~reinterpret<Bits<V>>(-V{}));
  else return x < 0 ? -x : x;
}

// The chain rule's product: a zero stays zero beside an infinity or NaN.
template <class V> INLINE V chain(V a, V b) { return (a == 0) | (b == 0) ? V{} : a * b; }

// The compiler may not contract on its own, or one expression could round differently in two passes.
template <class V> INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = sizeof(Element<V>) == 4;
#if defined(__x86_64__)
  if constexpr (in_x86_register<V>) {
    if constexpr (single) asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    else asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == 16) {
    if constexpr (single) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#endif
  return a * b + c;
}

// ln 2 is split so that its high part times any exponent is exact. Series end below the last place.
template <class T> struct Format {
  static constexpr int mantissa = 23, bias = 127, exp_terms = 7, log_terms = 4;
  static constexpr T ln2_high = 0x1.62e4p-1, ln2_low = 1.4286068203094173e-6, exp_limit = 104;
};
template <> struct Format<f64> {
  static constexpr int mantissa = 52, bias = 1023, exp_terms = 13, log_terms = 10;
  static constexpr f64 ln2_high = 0x1.62e42feep-1, ln2_low = 1.9082149292705877e-10, exp_limit = 746;
};

constexpr f64 inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// 1/n! + r/(n+1)! + r^2/(n+2)! ...
template <int n, class V> INLINE V exp_series(V r) {
  constexpr Element<V> term = inverse_factorial(n);
  if constexpr (n == Format<Element<V>>::exp_terms) return filled<V>(term);
  else return multiply_add(exp_series<n + 1>(r), r, filled<V>(term));
}

// x = n ln 2 + r, for x above -exp_limit.
// 2^n comes as two factors, so that subnormal and infinite results come out by rounding.
template <class V, bool clamps = true> struct Exponential {
  V r, n, first_factor, second_factor;
  Bits<V> exponent;  // n, where a number has its exponent
  __attribute__((always_inline)) explicit Exponential(V x) {
    using T = Element<V>;
    using F = Format<T>;
    using U = Like<decltype(Element<Bits<V>>{} + 0u), V>;
    if (clamps) x = F::exp_limit < x ? filled<V>(F::exp_limit) : x;
    // Adding this leaves n + 2 * bias in the low bits.
    constexpr T shifter = T(3LL << (F::mantissa - 1)) + 2 * F::bias;
    const V shifted = multiply_add(x, filled<V>(T(1.4426950408889634)), filled<V>(shifter));
    n = shifted - shifter;
    r = multiply_add(n, filled<V>(-F::ln2_low), multiply_add(n, filled<V>(-F::ln2_high), x));
    const U both = reinterpret<U>(shifted), half = both >> 1;
    exponent = reinterpret<Bits<V>>((both - 2 * F::bias) << F::mantissa);
    first_factor = reinterpret<V>(half << F::mantissa);
    second_factor = reinterpret<V>((both - half) << F::mantissa);
  }
};

template <class V> INLINE V exp(V x) {
  // Processors take long to round a product to zero, and masked logits ask for little else.
#if defined(__AVX512VL__) && defined(__AVX512BW__)
  if constexpr (in_x86_register<V> && sizeof(Element<V>) == 4) {
    const V limit = filled<V>(Format<f32>::exp_limit);
    u16 counts;
    asm("vcmpnltps %2, %1, %0" : "=Yk"(counts) : "v"(x), "v"(-limit));
    asm("vminps %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));  // keeps a NaN in x
    const Exponential<V, false> e(x);
    asm("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(x) : "v"(exp_series<0>(e.r)), "v"(e.n), "Yk"(counts));
    return x;
  }
#endif
  const auto vanishes = x < -Format<Element<V>>::exp_limit;
#if defined(__x86_64__)
  // If each result is zero or a normal number, adding n to its exponent gives the same bits in fewer steps.
  if constexpr (in_x86_register<V> && sizeof(V) <= 32 && sizeof(Element<V>) == 4) {
    const auto is_far = reinterpret<Bits<V>>(abs(x)) > reinterpret<i32>(86.0f);  // or NaN
    bool all_far_vanish;
    asm("vtestps %2, %1" : "=@ccc"(all_far_vanish) : "x"(vanishes), "x"(is_far));
    if (__builtin_expect(all_far_vanish, true)) {
      const Exponential<V, false> e(x);
      return reinterpret<V>((reinterpret<Bits<V>>(exp_series<0>(e.r)) + e.exponent) & ~is_far);
    }
  }
#endif
  const Exponential<V> e(vanishes ? V{} : x);
  return vanishes ? V{} : exp_series<0>(e.r) * e.first_factor * e.second_factor;
}

template <class V> INLINE V expm1(V x) {
  const Exponential<V> e(x < -40 ? filled<V>(-40) : x);
  const V small = exp_series<1>(e.r) * e.r, scale = e.first_factor * e.second_factor;
  return x > 40 ? (small + 1) * e.first_factor * e.second_factor : small * scale + (scale - 1);
}

template <class V> INLINE V tanh(V x) {
  const V grown = expm1(2 * min(abs(x), filled<V>(20)));
  const V size = grown / (grown + 2);
  return x == 0 ? x : x < 0 ? -size : size;
}

// 2/(2n+1) + 2z/(2n+3) + ...
template <int n, class V> INLINE V log_series(V z) {
  constexpr Element<V> term = 2.0 / (2 * n + 1);
  if constexpr (n == Format<Element<V>>::log_terms) return filled<V>(term);
  else return multiply_add(log_series<n + 1>(z), z, filled<V>(term));
}

// x = 2^n (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(s) for s = f / (2 + f).
template <class V> INLINE V log(V x) {
  using T = Element<V>;
  using F = Format<T>;
  const auto tiny = x < T(0x1p-100);
  const Bits<V> bits = reinterpret<Bits<V>>(V(tiny ? x * T(0x1p60) : x));
  const Bits<V> exponent = (bits - reinterpret<Bits<V>>(filled<V>(T(0.7071067811865476)))) >> F::mantissa;
  const V f = reinterpret<V>(bits - (exponent << F::mantissa)) - 1;
  const V n = convert<T>(convert<i32>(exponent)) - (tiny ? filled<V>(60) : V{});
  const V s = f / (2 + f), z = s * s;
  const V y = n * F::ln2_high + (f - (s * (f - z * log_series<1>(z)) - n * F::ln2_low));
  return x > 0 ? (x == T(infinity()) ? x : y) : x == 0 ? filled<V>(-infinity()) : filled<V>(not_a_number());
}

// The sum loses low bits of x, which the logarithm's slope puts back.
template <class V> INLINE V log1p(V x) {
  const V sum = 1 + x, y = log(sum);
  return sum == 1 ? x : y - y == 0 ? y + (x - (sum - 1)) / sum : y;
}
