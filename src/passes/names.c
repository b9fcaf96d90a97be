#include "passes/passes.h"

const char *const wk_pass_names[WK_PASS_COUNT] = {
    "simplify",       "attention",          "recompute", "epilogue",   "layout",
    "fuse",           "horizontal_fusion",  "in_place",  "row_tiling", "plan",
    "concatenations", "depth_first_tiling", "winograd",  "loss_tiling"};
