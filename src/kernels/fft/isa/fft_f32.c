#include "kernels/vec/vec.h"

typedef float real;
typedef vec reals;
#define WIDTH LANES
#define multiply_add vec_fma
#include "kernels/fft/isa/transform.h"

const wk_fft_kernels WK_PER_ISA(wk_fft_f32) = {WIDTH, transform};
