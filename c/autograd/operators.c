/* The four arithmetic operators of Tensor, as slots: a method in Python would add a tenth to each.
 *
 * An operand that is a tensor, a float or an int goes straight to the op. Python converts or
 * refuses any other. The ops are set while pyobjpreserve.tensor is imported, and live for good. */
#include "classes.h"

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, OPERATOR_COUNT };

static _Atomic(PyObject *) ops[OPERATOR_COUNT];

static bool is_ready(PyObject *operand)
{
    return PyFloat_CheckExact(operand) || PyLong_CheckExact(operand) || as_tensor(operand);
}

static PyObject *operate(int which, PyObject *left, PyObject *right)
{
    PyObject *op = atomic_load(&ops[which]);
    bool reflected = !as_tensor(left);
    if (!op || (reflected && !as_tensor(right)))
        Py_RETURN_NOTIMPLEMENTED;
    if (is_ready(reflected ? left : right))
        return apply_op((Op *)op, (PyObject *[]){left, right}, 2);
    PyObject *args[] = {op, reflected ? right : left, reflected ? left : right,
                        reflected ? Py_True : Py_False};
    return call_policy(POLICY_OPERATE, args, 4);
}

static PyObject *add(PyObject *a, PyObject *b) { return operate(ADD, a, b); }
static PyObject *subtract(PyObject *a, PyObject *b) { return operate(SUBTRACT, a, b); }
static PyObject *multiply(PyObject *a, PyObject *b) { return operate(MULTIPLY, a, b); }
static PyObject *divide(PyObject *a, PyObject *b) { return operate(DIVIDE, a, b); }

PyNumberMethods tensor_operators = {
    .nb_add = add,
    .nb_subtract = subtract,
    .nb_multiply = multiply,
    .nb_true_divide = divide,
};

static PyObject *set_operators(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!check_count("set_operators", count, OPERATOR_COUNT))
        return NULL;
    for (int i = 0; i < OPERATOR_COUNT; i++) {
        if (!Py_IS_TYPE(args[i], &Op_Type))
            return PyErr_Format(PyExc_TypeError, "expected an Op, not %T", args[i]);
        atomic_store(&ops[i], args[i]);
    }
    Py_RETURN_NONE;
}

PyMethodDef operator_functions[] = {
    {"set_operators", AS_METHOD(set_operators), METH_FASTCALL, NULL},
    {0},
};
