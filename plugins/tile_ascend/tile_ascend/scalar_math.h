// The scalar unit has no mathematical library. These are within a few units in the last place, for ordinary arguments.
TL_FUNCTION float tl_float(unsigned bits) { return tl_bits_as<float>(bits); }
TL_FUNCTION float tl_f_abs(float x) { return tl_float(tl_bits_as<unsigned>(x) & 0x7fffffffu); }
TL_FUNCTION float tl_f_copysign(float x, float y) {
  return tl_float((tl_bits_as<unsigned>(x) & 0x7fffffffu) | (tl_bits_as<unsigned>(y) & 0x80000000u));
}
TL_FUNCTION bool tl_f_isnan(float x) { return tl_bits_as<unsigned>(tl_f_abs(x)) > 0x7f800000u; }
TL_FUNCTION bool tl_f_isinf(float x) { return tl_bits_as<unsigned>(tl_f_abs(x)) == 0x7f800000u; }
TL_FUNCTION bool tl_f_isfinite(float x) { return tl_bits_as<unsigned>(tl_f_abs(x)) < 0x7f800000u; }
TL_FUNCTION float tl_f_min(float a, float b) { return b < a || tl_f_isnan(a) ? b : a; }
TL_FUNCTION float tl_f_max(float a, float b) { return b > a || tl_f_isnan(a) ? b : a; }
TL_FUNCTION float tl_f_trunc(float x) { return tl_f_abs(x) < 8388608.0f ? tl_f_copysign((float)(int)x, x) : x; }
TL_FUNCTION float tl_f_floor(float x) { return tl_f_trunc(x) > x ? tl_f_trunc(x) - 1 : tl_f_trunc(x); }
TL_FUNCTION float tl_f_ceil(float x) { return -tl_f_floor(-x); }
TL_FUNCTION float tl_f_round_away(float x) { return tl_f_trunc(x + tl_f_copysign(0.49999997f, x)); }
TL_FUNCTION float tl_f_round_even(float x) {
  return tl_f_abs(x - tl_f_trunc(x)) == 0.5f ? 2 * tl_f_round_away(x / 2) : tl_f_round_away(x);
}
TL_FUNCTION float tl_f_sqrt(float x) { return __builtin_sqrtf(x); }
TL_FUNCTION float tl_f_rsqrt(float x) { return 1 / tl_f_sqrt(x); }

// exp(rest) * 2^power, for a small rest.
TL_FUNCTION float tl_scaled_exp(float rest, float power) {
  if (!(tl_f_abs(power) < 200)) return power < 0 ? 0 : power * 3e38f;
  float sum = 1;
  for (int term = 8; term > 0; --term) sum = 1 + sum * rest / (float)term;
  int low = (int)power / 2, high = (int)power - low;
  return sum * tl_float((unsigned)(low + 127) << 23) * tl_float((unsigned)(high + 127) << 23);
}
TL_FUNCTION float tl_f_exp(float x) {
  float power = tl_f_round_away(x * 1.442695041f);
  return tl_scaled_exp(x - power * 0.693359375f + power * 2.12194440e-4f, power);
}
TL_FUNCTION float tl_f_exp2(float x) { return tl_scaled_exp((x - tl_f_round_away(x)) * 0.6931471806f, tl_f_round_away(x)); }
TL_FUNCTION float tl_f_exp10(float x) { return tl_f_exp(x * 2.302585093f); }
TL_FUNCTION float tl_f_log(float x) {
  if (!(x > 0) || tl_f_isinf(x)) return x == 0 ? tl_float(0xff800000u) : x < 0 ? tl_float(0x7fc00000u) : x;
  int shift = x < 1e-30f ? 32 : 0, bits = tl_bits_as<int>(shift ? x * 4294967296.0f : x);
  int power = (bits - 0x3f3504f3) >> 23;
  float near_one = tl_float((unsigned)bits - ((unsigned)power << 23)), s = (near_one - 1) / (near_one + 1), sum = 0;
  for (int term = 11; term > 0; term -= 2) sum = sum * s * s + 2 / (float)term;
  return (float)(power - shift) * 0.6931471806f + s * sum;
}
TL_FUNCTION float tl_f_log2(float x) { return tl_f_log(x) * 1.442695041f; }
TL_FUNCTION float tl_f_log10(float x) { return tl_f_log(x) * 0.4342944819f; }
TL_FUNCTION float tl_f_log1p(float x) { return 1 + x == 1 || x > 3e38f ? x : tl_f_log(1 + x) * (x / (1 + x - 1)); }
TL_FUNCTION float tl_f_pow(float x, float y) {
  if (y == 0 || x == 1) return 1;
  bool whole = tl_f_trunc(y) == y, odd = whole && tl_f_trunc(y / 2) != y / 2;
  float size = tl_f_exp(y * tl_f_log(whole ? tl_f_abs(x) : x));
  return odd ? tl_f_copysign(size, x) : size;
}
TL_FUNCTION float tl_f_tanh(float x) {
  float fraction = 15;
  for (int odd = 13; odd > 0; odd -= 2) fraction = (float)odd + x * x / fraction;
  return tl_f_abs(x) < 1 ? x / fraction : 1 - 2 / (tl_f_exp(2 * x) + 1);
}

// sin(x + quarters * pi / 2). It loses accuracy beyond |x| of about 10,000.
TL_FUNCTION float tl_turned_sin(float x, int quarters) {
  float turns = tl_f_round_away(x * 0.6366197724f), sum = 1;
  float rest = x - turns * 1.5703125f - turns * 4.837512969970703125e-4f - turns * 7.549789954891882e-8f;
  quarters += (int)turns;
  for (int term = 11 - (quarters & 1); term > 1; term -= 2) sum = 1 - sum * rest * rest / (float)(term * (term - 1));
  return (quarters & 1 ? sum : sum * rest) * (quarters & 2 ? -1.0f : 1.0f);
}
TL_FUNCTION float tl_f_sin(float x) { return tl_turned_sin(x, 0); }
TL_FUNCTION float tl_f_cos(float x) { return tl_turned_sin(x, 1); }
TL_FUNCTION float tl_f_erf(float x) {
  if (tl_f_abs(x) > 4) return tl_f_copysign(1, x);
  float sum = 1;
  for (int odd = 121; odd > 1; odd -= 2) sum = 1 + sum * 2 * x * x / (float)odd;
  return 1.128379167f * x * tl_f_exp(-x * x) * sum;
}
