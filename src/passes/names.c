#include "passes/passes.h"

const char *const wk_pass_names[WK_PASS_COUNT] = {"simplify", "attention", "recompute", "epilogue",
                                                  "layout",   "fuse",      "bundles",   "in_place",
                                                  "bands",    "plan",      "pieces",    "cascades"};
