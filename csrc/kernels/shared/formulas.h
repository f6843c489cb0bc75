/* Every scalar function and partial derivative, once. The includer defines FORMULA1 to FORMULA4,
 * as (name, arguments..., expression). */
FORMULA2(add, a, b, a + b)
