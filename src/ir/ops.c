#include "ir/ops.h"
#include "base/dtype.h"
#include <string.h>

#define BIT(dtype) (1u << (dtype))
#define ANY (BIT(WK_DTYPE_COUNT) - 1)
#define F32 BIT(WK_F32)
#define FLOAT (F32 | BIT(WK_F64))
#define INTEGER (BIT(WK_I32) | BIT(WK_I64))
#define BITS (INTEGER | BIT(WK_BOOL))
#define NUMBER (INTEGER | FLOAT)
#define WIDE (INTEGER | BIT(WK_F64))
#define SAMPLED (BIT(WK_I64) | FLOAT)
#define COMPUTE (BITS | FLOAT)
#define RESULTS(count) (((count) - 1) * WK_ANOTHER_RESULT)

enum {
    COMMUTES = WK_COMMUTES,
    COMPARES = WK_COMPARES,
    COSTLY = WK_COSTLY,
    CHECKS = WK_CHECKS,
    TAKES_EPILOGUE = WK_TAKES_EPILOGUE,
    ALONG = WK_ALONG,
};

const wk_op_info wk_ops[WK_OP_COUNT] = {
#define OP(name, operands, class, dtypes, flags) {#name, operands, WK_##class, dtypes, flags},
#include "ir/ops.def"
#undef OP
};

wk_op wk_op_named(const char *name) {
    int op = 0;
    while (op < WK_OP_COUNT && strcmp(wk_ops[op].name, name) != 0) op++;
    return (wk_op)op;
}
