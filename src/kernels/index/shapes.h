/* The shape rules of this folder's ops. */
#ifndef WK_KERNELS_INDEX_SHAPES_H
#define WK_KERNELS_INDEX_SHAPES_H

#include "ir/typing.h"

wk_status wk_infer_index_op(const wk_typing *typing);

#endif
