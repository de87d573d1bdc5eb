// The same functions for nanobind and for pybind11.
#include "shapes.hpp"

template <class Module> void add_shape_functions(Module &module, const std::string &prefix)
{
    using ShapePtr = pobj::ptr<Shape>;
    pobj::define<Shape>((prefix + "Shape").c_str());
    pobj::define<Square, Shape>((prefix + "Square").c_str());
    module.def("square", [](double side) { return pobj::make<Square>(side); });
    module.def("area", [](const ShapePtr &shape) { return shape->area(); });
    module.def("add", [](ShapePtr whole, ShapePtr part) { whole->parts.push_back(part); });
    module.def("part", [](ShapePtr whole, size_t index) { return whole->parts.at(index); });
    module.def("link", [](ShapePtr from, ShapePtr to) { from->next.store(to); });
    module.def("next", [](ShapePtr shape) { return shape->next.load(); });
    module.def("alive", [] { return shapes_alive.load(); });
}
