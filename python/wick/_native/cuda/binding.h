/* What the two files of the CUDA target's binding share. */
#ifndef WK_NATIVE_CUDA_BINDING_H
#define WK_NATIVE_CUDA_BINDING_H

#include "cuda/cuda.h"

/* While this thread records a CUDA graph, where its programs' checks report; else NULL. */
extern _Thread_local wk_cuda_report *wk_py_watching_report;

#endif
