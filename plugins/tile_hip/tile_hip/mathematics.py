"""C's mathematical functions for a bare clang. hiprtc has AMD's own, and skips these.

What the compiler cannot expand accurately by itself is computed in double precision, by series.
"""

from __future__ import annotations

import re

_BUILT_IN = "sqrt floor ceil trunc rint round fabs"
_BUILT_IN_FLOAT = "exp exp2 log log2 log10"
_THROUGH_DOUBLE = "exp10 log1p tanh sin cos erf"

# Each comes after those that it calls.
_SERIES = """
TL_FUNCTION double tl_small_expm1(double x) {  // for |x| below 0.7
  double sum = 0;
  for (int n = 18; n > 0; --n) sum = (sum + 1) * x * (1.0 / n);
  return sum;
}
TL_FUNCTION double tl_power(double x, double high, double low) {  // 2 to the power x * (high + low)
  if (!(__builtin_fabs(x) < 2000)) return x < 0 ? 0 : x * __builtin_inf();
  double whole = __builtin_rint(x * high), rest = __builtin_fma(x, high, -whole) + x * low;
  return __builtin_ldexp(1 + tl_small_expm1(rest * 0.6931471805599453), (int)whole);
}
TL_FUNCTION double exp2(double x) { return tl_power(x, 1, 0); }
TL_FUNCTION double exp(double x) { return tl_power(x, 1.4426950408889634, 2.0355273740931033e-17); }
TL_FUNCTION double exp10(double x) { return tl_power(x, 3.321928094887362, 1.661617516973592e-16); }
TL_FUNCTION double tl_logarithm(double x, double of_two, double of_e) {
  if (!(x > 0 && x < __builtin_inf())) return x == 0 ? -__builtin_inf() : x < 0 ? __builtin_nan("") : x;
  int exponent;
  double fraction = __builtin_frexp(x, &exponent), sum = 0;
  if (fraction < 0.7071) fraction *= 2, --exponent;
  double ratio = (fraction - 1) / (fraction + 1);
  for (int n = 23; n > 0; n -= 2) sum = sum * ratio * ratio + 2.0 / n;
  return exponent * of_two + sum * ratio * of_e;
}
TL_FUNCTION double log(double x) { return tl_logarithm(x, 0.6931471805599453, 1); }
TL_FUNCTION double log2(double x) { return tl_logarithm(x, 1, 1.4426950408889634); }
TL_FUNCTION double log10(double x) { return tl_logarithm(x, 0.3010299956639812, 0.4342944819032518); }
TL_FUNCTION double log1p(double x) {
  double sum = 1 + x;
  return sum == 1 || sum == __builtin_inf() ? x : log(sum) * (x / (sum - 1));
}
TL_FUNCTION double pow(double x, double y) {
  bool is_whole = y == __builtin_rint(y), is_odd = is_whole && y / 2 != __builtin_rint(y / 2);
  if (y == 0 || x == 1 || (x == -1 && is_whole && !is_odd)) return 1;
  if (x < 0 && x > -__builtin_inf() && !is_whole) return __builtin_nan("");
  double size = exp2(y * log2(__builtin_fabs(x)));
  return is_odd ? __builtin_copysign(size, x) : size;
}
TL_FUNCTION double tanh(double x) {
  double twice = 2 * __builtin_fabs(x), grown = twice < 0.7 ? tl_small_expm1(twice) : exp(twice) - 1;
  return __builtin_copysign(twice > 50 ? 1 : grown / (grown + 2), x);
}
TL_FUNCTION double tl_sine(double x, int quarter_turns) {
  for (int pass = 0; pass < 7 && __builtin_fabs(x) > 0.8; ++pass) {
    double turns = __builtin_rint(x * 0.6366197723675814);
    x = __builtin_fma(-turns, 6.123233995736766e-17, __builtin_fma(-turns, 1.5707963267948966, x));
    x = __builtin_fma(turns, 1.4973849048591698e-33, x);
    quarter_turns += turns == turns && x == x ? int(turns - 4 * __builtin_floor(turns / 4)) : 0;
  }
  double sum = 1;
  for (int n = 19 - quarter_turns % 2; n > 1; n -= 2) sum = 1 - sum * x * x / (n * (n - 1));
  return (quarter_turns % 2 ? sum : sum * x) * (quarter_turns & 2 ? -1 : 1);
}
TL_FUNCTION double sin(double x) { return tl_sine(x, 0); }
TL_FUNCTION double cos(double x) { return tl_sine(x, 1); }
TL_FUNCTION double erf(double x) {
  if (!(__builtin_fabs(x) < 6)) return x == x ? __builtin_copysign(1, x) : x;
  double term = x, sum = x;
  for (int n = 3; sum + term != sum; n += 2) term *= 2 * x * x / n, sum += term;
  return 1.1283791670955126 * exp(-x * x) * sum;
}
TL_FUNCTION float powf(float x, float y) { return pow((double)x, (double)y); }
"""


def _definitions() -> dict[str, str]:
    texts = re.findall(r"TL_FUNCTION .*?(?=\nTL_FUNCTION|\n\Z)", _SERIES, re.DOTALL)
    for kind, f in (("float", "f"), ("double", "")):
        for name in _BUILT_IN.split() + (_BUILT_IN_FLOAT.split() if f else []):
            texts.append(f"TL_FUNCTION {kind} {name}{f}({kind} x) {{ return __builtin_{name}{f}(x); }}")
        for name in ("fmin", "fmax", "copysign"):
            texts.append(f"TL_FUNCTION {kind} {name}{f}({kind} x, {kind} y) {{ return __builtin_{name}{f}(x, y); }}")
        texts.append(f"TL_FUNCTION {kind} rsqrt{f}({kind} x) {{ return 1 / __builtin_sqrt{f}(x); }}")
    texts += [f"TL_FUNCTION float {name}f(float x) {{ return {name}((double)x); }}" for name in _THROUGH_DOUBLE.split()]
    return {text.partition("(")[0].split()[-1]: text for text in texts}


_DEFINITIONS = _definitions()
NAMES = frozenset(_DEFINITIONS)


def needed_by(source: str) -> str:
    """The definitions of the functions that `source` calls."""
    called, found = set(re.findall(r"\w+(?=\s*\()", source)), []
    for name, text in reversed(_DEFINITIONS.items()):
        if name in called:
            called.update(re.findall(r"\w+(?=\()", text))
            found.append(text)
    return "\n".join(["#ifndef __HIPCC_RTC__", *reversed(found), "#endif"]) if found else ""
