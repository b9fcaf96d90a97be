#include "passes/passes.h"

const char *const wk_pass_names[WK_PASS_COUNT] = {"simplify", "recompute", "epilogue", "layout",
                                                  "fuse",     "in_place",  "bands",    "plan"};
