/* Builds and runs loops for the tests and the benchmark. */
#ifndef WK_TESTS_LOOP_BUILDER_H
#define WK_TESTS_LOOP_BUILDER_H

#include "base/dtype.h"
#include "check.h"
#include "jit/jit.h"
#include "loops/loop.h"

#define MOST_INSTRUCTIONS 1024

typedef struct {
    wk_loop loop;
    wk_access accesses[MOST_INSTRUCTIONS];
    wk_instruction instructions[MOST_INSTRUCTIONS];
    void *addresses[MOST_INSTRUCTIONS];
} loop_builder;

static inline void start_loop(loop_builder *builder, wk_shape shape, unsigned reduced) {
    builder->loop = (wk_loop){shape, reduced, 0, 0, builder->accesses, builder->instructions};
}

static inline int add_instruction(loop_builder *builder, wk_instruction instruction) {
    CHECK(builder->loop.instruction_count < MOST_INSTRUCTIONS, "the loop is too long");
    builder->instructions[builder->loop.instruction_count] = instruction;
    return builder->loop.instruction_count++;
}

static inline int add_access(loop_builder *builder, wk_dtype dtype, void *address, const int64_t *strides) {
    wk_access *access = &builder->accesses[builder->loop.access_count];
    *access = (wk_access){.dtype = dtype, .overwrites = WK_NO_ACCESS};
    for (int d = 0; d < builder->loop.shape.rank; d++) access->strides[d] = strides[d];
    builder->addresses[builder->loop.access_count] = address;
    return builder->loop.access_count++;
}

static inline int add_op(loop_builder *builder, wk_op op, wk_dtype dtype, int x, int y, int z) {
    return add_instruction(builder, (wk_instruction){op, dtype, {x, y, z}, WK_NO_ACCESS, 0});
}

static inline int add_load(loop_builder *builder, wk_dtype dtype, void *address, const int64_t *strides) {
    int access = add_access(builder, dtype, address, strides);
    return add_instruction(builder, (wk_instruction){WK_OP_input, dtype, .access = access});
}

static inline int add_real(loop_builder *builder, wk_dtype dtype, double value) {
    wk_instruction constant = {WK_OP_constant, dtype, .access = WK_NO_ACCESS};
    memcpy(&constant.immediate, &value, sizeof value);
    return add_instruction(builder, constant);
}

/* A store or a reduction. */
static inline int add_write(loop_builder *builder, wk_op op, wk_dtype dtype, int x, int y, void *address,
                            const int64_t *strides) {
    return add_instruction(
        builder, (wk_instruction){op, dtype, {x, y}, add_access(builder, dtype, address, strides), 0});
}

static inline int add_store(loop_builder *builder, int value, void *address, const int64_t *strides) {
    return add_write(builder, WK_OP_update, builder->instructions[value].dtype, value, 0, address, strides);
}

/* Stores over the array that the instruction `load` reads. */
static inline int add_overwrite(loop_builder *builder, int value, int load) {
    int old = builder->instructions[load].access;
    int store = add_store(builder, value, builder->addresses[old], builder->accesses[old].strides);
    builder->accesses[builder->instructions[store].access].overwrites = old;
    return store;
}

typedef struct {
    const wk_tiled_loop *plan;
    void *const *addresses;
    wk_loop_fault fault;
    bool passed, parallel;
} loop_outcome;

static inline void run_plan(const wk_workspace *workspace, void *context) {
    loop_outcome *outcome = context;
    outcome->passed = wk_loop_run(outcome->plan, outcome->addresses, workspace, &outcome->fault);
}

static inline loop_outcome run_loop(const loop_builder *builder, wk_target target) {
    wk_arena arena = {0};
    loop_outcome outcome = {wk_loop_plan(&builder->loop, target, wk_jit(target.isa), &arena),
                            .addresses = builder->addresses};
    outcome.parallel = wk_loop_is_parallel(outcome.plan);
    if (!outcome.parallel) target.threads = 1;
    with_workspace(target, wk_loop_scratch(outcome.plan), run_plan, &outcome);
    wk_arena_free(&arena);
    return outcome;
}

#endif
