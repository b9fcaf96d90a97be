/* The sharding rules: the ways in which one axis of the grid can divide a node's work. */
#ifndef WK_SPMD_RULES_H
#define WK_SPMD_RULES_H

#include "spmd/partitioner/split.h"

/* A node's sides are its operands, and its result. */
enum { WK_RESULT = WK_MAX_OPERANDS, WK_SIDES };

/* All zero has every device along the axis do all the work. */
typedef struct {
    wk_cut cuts[WK_SIDES];
    bool
        is_partial; /* the devices' results have yet to be combined: by the reduction's own op, else summed */
    bool is_masked; /* a gather or scatter whose devices each take the indices that fall in their shard */
} wk_way;

/* The way in which this side has this cut, if the op has one. */
bool wk_way_from(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, int parts, wk_way *way);

/* A way for each axis. */
typedef struct {
    wk_split splits[WK_SIDES];
    unsigned divided, partial, masked; /* masks of axes */
} wk_choice;

bool wk_choice_admits(const wk_grid *grid, const wk_graph *graph, const wk_node *node,
                      const wk_choice *choice, int axis, const wk_way *way);
void wk_choice_add(wk_choice *choice, int axis, const wk_way *way);
/* Gives each axis that has no way yet the one that keeps this side's split, where that is possible. */
void wk_choice_follow(const wk_grid *grid, const wk_graph *graph, const wk_node *node, wk_choice *choice,
                      int side, const wk_split *split);
/* For a cut that the op cannot work with: a way that cuts another dimension of the operand evenly. */
bool wk_way_elsewhere(const wk_grid *grid, const wk_graph *graph, const wk_node *node,
                      const wk_choice *choice, int operand, int axis, wk_way *way);

/* Lists the operands, first those whose split the result should rather keep. */
void wk_operands_by_precedence(const wk_graph *graph, const wk_node *node, int *operands);
/* Whether the op's work is worth dividing whatever that moves. */
bool wk_is_heavy(const wk_node *node);
int64_t wk_multiplies(const wk_graph *graph, const wk_node *node);

#endif
