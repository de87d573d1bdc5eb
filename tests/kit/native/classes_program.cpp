// pobj::make() and its members, in a program with no Python.
#undef NDEBUG
#include "shapes.hpp"

#include <cassert>
#include <thread>
#include <unordered_set>

struct Pair : Shape { // it has no define<>(), and makes others while it is being made
    explicit Pair(double second)
    {
        parts.push_back(pobj::make<Square>(1));
        parts.push_back(pobj::make<Square>(second));
    }
    double area() const override { return parts.at(0)->area() + parts.at(1)->area(); }
};

template <class Error, class Work> static bool throws(Work work)
{
    try {
        work();
    } catch (const Error &) {
        return true;
    }
    return false;
}

int main()
{
    assert(throws<std::invalid_argument>([] { pobj::define<Square, Shape>("shapes.Square"); }));
    pobj::define<Shape>("shapes.Shape");
    pobj::define<Square, Shape>("shapes.Square");
    {
        auto square = pobj::make<Square>(3);
        pobj::ptr<Shape> shape = square, pair = pobj::make<Pair>(2);
        pobj::ptr<> any = shape;
        assert(shape->area() == 9 && pair->area() == 5 && shapes_alive == 4);
        assert(reinterpret_cast<uintptr_t>(square.get()) % 64 == 0 && shape.get() == square.get());
        assert(pobj::cast<Square>(any) == square && pobj::share(shape.get()) == shape);
        assert(!pobj::cast<Square>(pair) &&
               !pobj::cast<Shape>(pobj::ptr<>::steal(pobj_list_new())));
        assert((std::unordered_set<pobj::ptr<Shape>>{shape, square, pair}.size() == 2));

        assert(throws<std::invalid_argument>([] { (void)pobj::make<Pair>(-1); }));
        assert(throws<std::logic_error>([] { Square on_the_stack(1); }));
        assert(throws<std::out_of_range>([&] { (void)pair->parts.at(2); }));
        assert(shapes_alive == 4 && pair->parts.erase(0)->area() == 1);
        assert(shapes_alive == 3);

        shape->parent.store(pair);
        assert(shape->parent.load() == pair);
        pair.reset();
        assert(!shape->parent.load() && shapes_alive == 1);

        auto work = [&] {
            for (int i = 0; i < 20000; i++) {
                shape->next.store(pobj::make<Square>(2));
                shape->parts.push_back(shape->next.load());
                assert(shape->parts.erase(0)->area() == 4);
            }
        };
        std::thread first(work), second(work);
        first.join();
        second.join();
        assert(shape->parts.size() == 0 && shape->parts.items().empty());

        for (int i = 0; i < 300000; i++) { // a chain far deeper than the stack
            pobj::ptr<Shape> link = pobj::make<Square>(1);
            link->next.store(shape);
            shape = link;
        }
    }
    assert(shapes_alive == 0 && pobj_live_count() == 0);
}
