// The function of each row of ACTIVATIONS in tuner/_core/activations.py. One that is missing here is a compile error.
namespace activations {

constexpr float LOG2_E = 1.44269504f;

DEVICE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

DEVICE float reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

// x / (1 + 2^exponent)
DEVICE float damped(float x, float exponent) { return x * reciprocal(1 + power_of_two(exponent)); }

DEVICE float identity(float x) { return x; }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }
DEVICE float silu(float x) { return damped(x, -LOG2_E * x); }

// The tanh form, by way of the sigmoid: tanh.approx has too few bits where the result is small.
DEVICE float gelu(float x) {
  constexpr float SLOPE = -2 * 0.79788456f * LOG2_E;
  return damped(x, x * (SLOPE + SLOPE * 0.044715f * x * x));
}

// x times the normal distribution function. The polynomial is a minimax fit to log2 of its tail, which it gives within
// 1e-7 for every x. erff, or any formula with more values live at once, makes most large tiles spill.
DEVICE float gelu_erf(float x) {
  const float z = fabsf(x);
  float sum = -0.00041257394f + z * (-6.9460534e-5f + z * (1.4932398e-5f + z * -8.468856e-7f));
  sum = -1.1511106f + z * (-0.45914826f + z * (-0.052709389f + z * (0.0074037334f + z * sum)));
  const float tail = power_of_two(z * sum - 1);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace activations
