/* What infer.c shares with the rules in the other infer_ files. */
#ifndef WK_IR_TYPING_H
#define WK_IR_TYPING_H

#include "base/error.h"
#include "ir/graph.h"

/* One node being typed. */
typedef struct {
    wk_node *node;
    const wk_node *operands[WK_MAX_OPERANDS];
    const char *name;
    wk_error *error;
} wk_typing;

wk_status wk_expect_attributes(const wk_typing *typing, int count);
wk_status wk_infer_attention(const wk_typing *typing);
wk_status wk_infer_conv(const wk_typing *typing);
wk_status wk_infer_pool(const wk_typing *typing);
wk_status wk_infer_along(const wk_typing *typing);
wk_status wk_infer_search(const wk_typing *typing);
wk_status wk_infer_bags(const wk_typing *typing);

#endif
