// Lets pybind11's functions take and return a pobj::ptr<T>. Call pobj_import() in your module.
#ifndef PYOBJPRESERVE_PYBIND11_HPP
#define PYOBJPRESERVE_PYBIND11_HPP

#include <pybind11/pybind11.h>

#include "pyobjpreserve.hpp"

namespace pybind11::detail {

template <class Pointee> struct type_caster<pobj::ptr<Pointee>> {
    PYBIND11_TYPE_CASTER(pobj::ptr<Pointee>, const_name("pyobjpreserve.Object"));

    // As for its own holders, None is an empty pointer unless the parameter has none(false).
    bool load(handle source, bool)
    {
        if (source.is_none())
            return value.reset(), true;
        value = pobj::cast<Pointee>(pobj::ptr<>::steal(pobj_unwrap(source.ptr())));
        PyErr_Clear(); // pybind11 goes on to the next overload, and words the error itself
        return bool(value);
    }

    static handle cast(const pobj::ptr<Pointee> &pointer, return_value_policy, handle)
    {
        return pointer ? pobj_wrap(pointer.object()) : none().release();
    }
};

} // namespace pybind11::detail

#endif
