/* What the host of a loaded model and its builtins share. After a failure, which false or NULL stands for,
 * the run on this thread holds the error. */
#ifndef WK_MODEL_HOST_H
#define WK_MODEL_HOST_H

#include "model/model.h"

/* host.c */

bool wk_host_fail(wk_status status, const char *message);
/* For what only an invalid file does. */
bool wk_host_refuse(const char *what);
void *wk_host_no_memory(void);

void wk_object_retain(void *pointer);
/* Accepts NULL. */
void wk_object_release(void *pointer);
/* `bytes` of new memory, for an array that is otherwise like `form`. */
wk_object *wk_new_array(wk_object form, size_t bytes);
void *wk_new_number(wk_dtype dtype, wk_number number);

bool wk_host_call_function(wk_function *function, wk_object *const *inputs, wk_object **outputs);

/* builtins.c: the host's `call`. */
bool wk_call_builtin(void *pointer, void *const *given, int count, void **results, int result_count);

#endif
