// Classes that the three C++ tests share.
#include <pyobjpreserve.hpp>

inline std::atomic<int> shapes_alive{0};

struct Shape : pobj::object {
    pobj::field<Shape> next{this, "next"};
    pobj::field<Shape, POBJ_WEAK_EDGE> parent{this, "parent"};
    pobj::vector<Shape> parts{this, "parts"};

    Shape() { shapes_alive++; }
    ~Shape() override { shapes_alive--; }
    virtual double area() const = 0;
};

struct Labelled {
    virtual ~Labelled() = default;
    std::string label = std::string(100, 'x');
};

// Its Shape is not at its start, and it needs more alignment than malloc() gives.
struct alignas(64) Square : Labelled, Shape {
    explicit Square(double length) : side(length)
    {
        if (side < 0)
            throw std::invalid_argument("a side cannot be negative");
    }
    double area() const override { return side * side; }
    double side;
};
