#include "kernels/vec/vec_wide.h"

typedef double real;
typedef dvec reals;
#define WIDTH WIDE_LANES
#define multiply_add dvec_fma
#include "kernels/fft/isa/transform.h"

const wk_fft_kernels WK_PER_ISA(wk_fft_f64) = {WIDTH, transform};
