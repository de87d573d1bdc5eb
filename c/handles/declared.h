/* Floor 5 of the handles: a declared function, as bind/_declaration.py has worked it out, and one
 * call of it. */
#ifndef POBJ_DECLARED_H
#define POBJ_DECLARED_H

#include "lifetime.h"

enum { MOST_ARGUMENTS = 32 };

/* bind/_declaration.py numbers these in the same way. */
typedef enum { ROLE_VALUE, ROLE_CONSUMED, ROLE_KEPT, ROLE_RELEASED, ROLE_OUT, ROLE_ABOVE } role;
typedef enum {
    RESULT_PLAIN,
    RESULT_CALL,
    RESULT_NEW,
    RESULT_PART,
    RESULT_RETAINED,
    RESULT_SELF
} result_kind;

/* One of C's arguments. The objects are borrowed from the function's description, or NULL. */
typedef struct {
    int role;
    PyTypeObject *cls; /* that the value must have, or that ROLE_ABOVE looks for */
    int is_optional;   /* None will do as well */
    int forms;         /* in which C can be given a pointer as it is */
    PyObject *make;    /* a pointer from an address, in such a form; or the cell of ROLE_OUT */
    PyObject *null;    /* what stands for None */
} parameter;

/* What C returned or wrote, and what becomes of it. */
typedef struct {
    int cell; /* the argument that has it, or -1 */
    int kind;
    PyObject *target; /* a class, a function that gives one, or the function of RESULT_CALL */
    PyObject *owner;  /* Ellipsis, None, the index of an argument, or a class */
    PyObject *wrap;   /* makes a pointer of the value */
} output;

static inline bool is_new(const output *rule)
{
    return rule->kind == RESULT_NEW || rule->kind == RESULT_SELF;
}

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *dict, *description;
    PyObject *name; /* never freed */
    const char *caller;
    PyObject *function, *check, *combine; /* the last takes a tuple of several outputs */
    PyObject *keep, *let_go;              /* see _handles/_kept.py */
    PyObject *not_called;                 /* the exceptions that say that C was not entered */
    PyTypeObject *constructs;
    int fewest, most; /* of Python's arguments */
    int locks, is_reentrant, is_free;
    bool makes_handle, gives_handle; /* of a new pointer; of any */
    bool reads_new;                  /* other code runs while a new pointer is in hand */
    bool needs_more;                 /* than Python's arguments, before C can be called */
    bool is_plain;                   /* what C returns is the result, unchecked */
    int parameter_count, output_count;
    parameter *parameters; /* with one more, for any further arguments */
    output *outputs;
} Function;

typedef struct {
    Function *declared;
    thread *me;
    PyObject *self; /* of a constructor */
    PyObject *const *arguments;
    int argument_count, value_count;
    handle *first;    /* among the arguments */
    PyObject *kept;   /* the store of its keeper, or one that stands in for a result's */
    PyObject *ticket; /* what the keep hook gave, for the let_go hook */
    /* Sets of indexes: into values, and into used. */
    uint32_t owned_values, consumed, kept_handles, released;
    size_t use_count, root_count;
    frame frame;
    PyObject *spare, *values[MOST_ARGUMENTS]; /* the callee may use the slot before them */
    handle *used[MOST_ARGUMENTS], *roots[MOST_ARGUMENTS];
    uint8_t positions[MOST_ARGUMENTS]; /* of the used among the arguments */
} call;

/* ---- keeping.c. Each int is 0, or -1 with an exception. ---- */

/* Calls a function with `first` and then the arguments that Python gave. */
PyObject *call_with_arguments(PyObject *function, PyObject *first, const call *self);
/* Before C is called: keeps what the library will go on using. */
int keep_arguments(call *self);
/* C may take a consumed pointer over, and with it all that it uses. Call this only once those
 * handles are closed, and so can be given no more to keep. */
int inherit_from_consumed(call *self);
/* For a call that has a store: has a result keep what is in it, unless an argument does. */
int keep_in_result(call *self, handle *made);
/* After a success: lets go of what is released, and of what was in the slots. */
int let_go_of_replaced(const call *self, PyObject *const *outputs);

/* ---- results.c ---- */

/* The nearest handle of a class, from this one up through its owners. NULL with TypeError. */
handle *find_above(const call *self, handle *start, PyTypeObject *cls);
/* The handle that is to own an output, or NULL. 0, or -1 with TypeError. */
int choose_owner(const call *self, const output *rule, handle **owner);
/* Moves the pending exception to the call's frame. */
void note_failure(call *self);
/* Takes over what C returned, and gives the call's result. */
PyObject *make_result(call *self, PyObject *returned);

/* ---- call.c ---- */

/* `blank` is the handle that a constructor is to fill, and else NULL. */
PyObject *run_call(Function *declared, PyObject *blank, PyObject *const *args, Py_ssize_t count);
PyObject *call_declared(PyObject *function, PyObject *const *args, size_t count, PyObject *names);

/* ---- declared.c, callback.c ---- */

extern PyTypeObject Function_Type, Callback_Type;
extern PyMethodDef declared_functions[];
/* Lets a new class whose __init__ is a declared constructor be called without type.__call__. */
void shorten_construction(PyTypeObject *cls);
int declared_setup(void);
/* What the two types have in common with Python's functions. */
extern PyGetSetDef dict_getsets[];
PyObject *bind_to_instance(PyObject *self, PyObject *instance, PyObject *cls);

/* ---- methods.c ---- */

int handles_setup(void);
/* Adds this folder's types and functions to the extension module. */
int handles_export(PyObject *module);

#endif
