// The function of each row of ACTIVATIONS in tuner/_core/activations.py. One that is missing here is a compile error.
namespace activations {

constexpr float LOG2_E = 1.44269504f;

// x / (1 + 2^exponent)
DEVICE float damped(float x, float exponent) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return x * inverse;
}

DEVICE float identity(float x) { return x; }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }
DEVICE float silu(float x) { return damped(x, -LOG2_E * x); }

// The tanh form, by way of the sigmoid: tanh.approx has too few bits where the result is small.
DEVICE float gelu(float x) {
  constexpr float SLOPE = -2 * 0.79788456f * LOG2_E;
  return damped(x, x * (SLOPE + SLOPE * 0.044715f * x * x));
}

DEVICE float gelu_erf(float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); }

}  // namespace activations
