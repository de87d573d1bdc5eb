"""Object, as a Python class."""

import abc
import copy
import dataclasses
import pickle
import weakref
from pathlib import Path

import pytest
from specimens import Node

import pyobjpreserve as po
from stress.native import CNode, attached, take


class Slotted(po.Object):
    __slots__ = ("value",)


class Mixin:
    def greet(self):
        return f"hello {self.name}"


class Linked:
    __slots__ = ()
    link = po.Field()


def test_a_fresh_object_takes_attributes_and_weakrefs():
    obj = po.Object()
    obj.note = 1
    assert vars(obj) == {"note": 1}
    assert weakref.ref(obj)() is obj
    assert po.counts(obj) == (1, 0, True)
    assert po.counts(obj)._fields == ("strong", "weak", "has_pyobject")


def test_counts_follow_native_references_only():
    obj = po.Object()
    names = [obj, obj, weakref.ref(obj)]
    refs = [po.Ref(obj), po.Ref(obj), po.WeakRef(obj)]
    assert po.counts(names[0]) == (3, 1, True)
    refs.clear()
    assert po.counts(obj) == (1, 0, True)


@pytest.mark.parametrize("function", [po.counts, po.Ref, po.WeakRef])
@pytest.mark.parametrize("value", [None, 3, po.Object])
def test_only_objects_are_accepted(function, value):
    with pytest.raises(TypeError, match=f"{function.__name__}.* needs a pyobjpreserve.Object, not"):
        function(value)


def test_arguments_need_an_init_or_a_new():
    class Initialised(po.Object):
        def __init__(self, a, b):
            super().__init__()
            self.total = a + b

    class Made(po.Object):
        def __new__(cls, a):
            self = super().__new__(cls)
            self.a = a
            return self

    assert (Initialised(1, b=2).total, Made(4).a) == (3, 4)
    with pytest.raises(TypeError, match="Node.. takes no arguments"):
        Node(1)
    with pytest.raises(TypeError, match="takes no arguments"):
        Node(child=None)


def test_a_class_can_gain_a_constructor_after_it_has_been_called():
    class Late(po.Object):
        pass

    Late()
    Late.__init__ = lambda self, a=0, *, b=0: setattr(self, "given", (a, b))
    assert [Late().given, Late(1).given, Late(1, b=2).given] == [(0, 0), (1, 0), (1, 2)]


def test_class_keywords_reach_a_base_that_comes_after_object():
    class Registered:
        def __init_subclass__(cls, key):
            cls.key = key

    class Keyed(po.Object, Registered, key=3):
        pass

    assert Keyed.key == 3


def test_a_failed_init_frees_the_object():
    seen = []

    class Failing(Node):
        def __init__(self):
            self.child = Node()
            seen.extend([weakref.ref(self), weakref.ref(self.child)])
            raise KeyError

    try:
        Failing()
    except KeyError:
        assert seen[0]() is not None
    assert [ref() for ref in seen] == [None, None]


@pytest.mark.parametrize("bases", [(Mixin, Linked, Slotted), (Slotted, Linked, Mixin)])
def test_mixins_go_in_any_order_and_may_bring_fields(bases):
    obj = type("Mixed", bases, {})()
    obj.name, obj.value, obj.link = "you", 3, Node()
    ref, weak = po.Ref(obj), weakref.ref(obj.link)
    del obj
    assert (ref.get().greet(), ref.get().value, ref.get().link) == ("hello you", 3, weak())
    ref.reset()
    assert weak() is None


def test_class_assignment_keeps_fields():
    class Other(po.Object):
        child = po.Field()

    node = Node()
    node.child = child = Node()
    node.__class__ = Other
    assert node.child is None  # another declaration, so another edge
    node.__class__ = Node
    assert node.child is child


def test_class_assignment_cannot_forge_a_native_type():
    node = Node()
    node.__class__ = CNode
    with pytest.raises(TypeError, match="needs a native probe.Node"):
        node.left = node
    with pytest.raises(TypeError):
        node.__class__ = po.RefList
        node.append(node)
    with pytest.raises(TypeError):
        object.__new__(Node)


def test_abstract_classes_and_dataclasses_work():
    class Shape(po.Object, abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    @dataclasses.dataclass
    class Square(Shape):
        side: int

        def area(self):
            return self.side**2

    assert po.Ref(Square(3)).get().area() == 9
    with pytest.raises(TypeError, match="abstract class Shape"):
        Shape()


@pytest.mark.parametrize("slots", [False, True])
def test_an_annotated_field_of_a_dataclass_is_an_edge_that_defaults_to_none(slots):
    @dataclasses.dataclass(slots=slots)
    class Tree(po.Object):
        child: po.Field["Tree"] = po.Field()  # noqa: RUF009
        parent: po.WeakField["Tree"] = po.WeakField()  # noqa: RUF009

    @dataclasses.dataclass(slots=slots)
    class Labelled(Tree):
        label: str = ""

    for cls in (Tree, Labelled):
        leaf = cls()
        assert (leaf.child, leaf.parent) == (None, None)
        tree = cls(leaf, parent=leaf)
        assert tree.child is tree.parent is leaf
        assert po.counts(leaf) == (2, 1, True)


class WithNewArguments(Node):
    def __getnewargs__(self):
        return ()


class WithNewKeywords(po.RefList):
    def __getnewargs_ex__(self):
        return (), {}


@pytest.mark.parametrize("function", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_is_refused_rather_than_dropping_edges(function):
    plain = (Node(), po.RefList(), CNode(), po.Ref(Node()), po.WeakRef(Node()))
    for obj in (*plain, WithNewArguments(), WithNewKeywords()):
        with pytest.raises(TypeError, match="cannot pickle"):
            function(obj)


@pytest.mark.parametrize("hook", ["__getstate__", "__reduce__", "__reduce_ex__"])
def test_a_copy_is_left_to_a_class_that_saves_its_own_state(hook):
    def save(self, protocol=None):
        state = None, {"child": self.child}
        return state if hook == "__getstate__" else (type(self), (), state)

    class Saving(Node, type("Mixin", (), {hook: save})):
        pass

    root = Saving()
    root.child = Saving()
    assert copy.copy(root).child is root.child
    assert type(copy.deepcopy(root).child) is Saving


def test_a_native_type_wraps_as_its_class_and_subclasses_create_it():
    class Special(CNode):
        extra = po.Field()

    special = Special()
    special.left, special.extra = take(attached.node_new()), Node()
    assert (type(special.left), type(special.extra)) == (CNode, Node)


def test_tying_a_class_reports_mistakes():
    with pytest.raises(LookupError, match='no native type is named "nobody.Home"'):
        type("A", (po.Object,), {}, native="nobody.Home")
    with pytest.raises(TypeError, match="already tied to stress.native.CNode"):
        type("B", (po.Object,), {}, native="probe.Node")
    with pytest.raises(TypeError, match="several native types"):
        type("C", (po.RefList, CNode), {})


def test_get_include_has_the_header():
    assert "pobj_import" in (Path(po.get_include()) / "pyobjpreserve.h").read_text()


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_drain_refuses_a_bad_timeout(timeout):
    with pytest.raises(ValueError, match="timeout of zero seconds or more"):
        po.drain(timeout)
