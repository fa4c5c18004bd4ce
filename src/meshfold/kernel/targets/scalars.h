// Types and integer functions that are the same on every target.
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class A, class B> INLINE auto ceil_div(A a, B b) { return (a + b - 1) / b; }

// Never traps: a zero divisor is reported by the caller, and masked lanes hold zeros.
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }

template <class T> INLINE T integer_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  T power = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) power *= base;
  return power;
}

// Philox4x32-10 (Salmon et al., 2011): four random words for each counter and key.
struct Words { u32 a, b, c, d; };
INLINE Words philox_words(Words x, u32 key_low, u32 key_high) {
  for (int round = 0; round < 10; ++round, key_low += 0x9E3779B9u, key_high += 0xBB67AE85u) {
    const u64 first = u64(x.a) * 0xD2511F53u, second = u64(x.c) * 0xCD9E8D57u;
    x = Words{u32(second >> 32) ^ x.b ^ key_low, u32(second), u32(first >> 32) ^ x.d ^ key_high, u32(first)};
  }
  return x;
}

INLINE i64 philox(i64 index, i64 stream, i64 key) {
  const Words x = philox_words(Words{u32(index), u32(index >> 32), u32(stream), u32(stream >> 32)}, key, key >> 32);
  return i64(u64(x.b) << 32 | x.a);
}
