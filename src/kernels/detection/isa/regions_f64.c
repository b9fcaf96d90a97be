#include "kernels/vec/vec_wide.h"

typedef double real;
typedef unaligned_dvec reals;
#include "kernels/detection/isa/regions.h"
#include "kernels/detection/isa/suppression.h"

const wk_roi_align_kernels WK_PER_ISA(wk_roi_align_f64) = {pool_region, spread_regions};
const wk_nms_kernel WK_PER_ISA(wk_nms_f64) = {suppress};
