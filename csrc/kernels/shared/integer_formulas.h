/* The formulas that an int64 program may use, under their names in formulas.h. The includer defines
 * FORMULA1 to FORMULA3 in the same way, and includes integer_parts.h. Overflow wraps. */

// clang-format off
FORMULA2(add, a, b, (pk_wrapping)a + (pk_wrapping)b)
FORMULA2(subtract, a, b, (pk_wrapping)a - (pk_wrapping)b)
FORMULA2(multiply, a, b, (pk_wrapping)a * (pk_wrapping)b)
FORMULA2(remainder, a, b, pk_integer_remainder(a, b))
FORMULA1(negative, x, -(pk_wrapping)x)
FORMULA1(abs, x, x < 0 ? -(pk_wrapping)x : (pk_wrapping)x)
FORMULA2(maximum, a, b, a > b ? a : b)
FORMULA2(minimum, a, b, a < b ? a : b)
FORMULA3(clip, x, low, high, x > high || low > high ? high : x < low ? low : x)
FORMULA3(where, condition, a, b, condition ? a : b)
FORMULA2(equal, a, b, a == b)
FORMULA2(not_equal, a, b, a != b)
FORMULA2(less, a, b, a < b)
FORMULA2(less_equal, a, b, a <= b)
FORMULA2(greater, a, b, a > b)
FORMULA2(greater_equal, a, b, a >= b)
FORMULA2(logical_and, a, b, a != 0 && b != 0)
FORMULA2(logical_or, a, b, a != 0 || b != 0)
FORMULA2(logical_xor, a, b, (a != 0) != (b != 0))
FORMULA1(logical_not, x, x == 0)
FORMULA1(square, x, (pk_wrapping)x * (pk_wrapping)x)
FORMULA1(cube, x, (pk_wrapping)x * (pk_wrapping)x * (pk_wrapping)x)
FORMULA2(power, a, b, pk_integer_power(a, b))
FORMULA1(relu, x, x < 0 ? 0 : x)
// clang-format on
