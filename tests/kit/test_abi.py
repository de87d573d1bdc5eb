"""The C API against each release's record, and its header, table, .pxd and reference together."""

import re
import shutil
from pathlib import Path

import pytest

import pyobjpreserve as po
from verify import abi

pytestmark = [pytest.mark.thread_unsafe(reason="runs the compiler"), pytest.mark.iterations(1)]

CURRENT = Path(po.get_include())
REFERENCE = (Path(__file__).parents[2] / "docs" / "c-api.md").read_text(encoding="utf-8")
PXD = (CURRENT / "pobj.pxd").read_text(encoding="utf-8")
NOT_IN_THE_TABLE = {"pobj_import", "pobj_get_table", "pobj_use_table"}
TYPE_WORD = r"\b(?:const|struct|unsigned|void|char|int|long|float|double|\w+_t|pobj_\w+|_\w+)\b"


@pytest.fixture(scope="module")
def header():
    return abi.read_header(CURRENT)


def signature(declaration):
    """The types in a declaration of C, of Cython or of the reference, without any names."""
    text = re.sub(rf"\b{abi.declared_name(declaration)}\b", "", declaration, count=1)
    text = re.sub(r"\bPy(\w*Object)\b", lambda name: f"struct _{name[1].lower()}", text)
    text = text.replace("POBJ_MAX_DIMS", "64")
    return " ".join(re.findall(rf"{TYPE_WORD}|\b\d+|[*(),\[]", text.replace("(void)", "()")))


def signatures(declarations):
    return {abi.declared_name(each): signature(each) for each in declarations}


@pytest.mark.parametrize("record", sorted(abi.RECORDS.glob("*.c")), ids=lambda path: path.stem)
def test_the_headers_keep_the_abi_of_each_release(compile_source, record):
    compile_source(record, "-fsyntax-only")


def test_this_release_has_a_record():
    if re.fullmatch(r"[\d.]+", po.__version__):
        release = po.__version__.rpartition(".")[0]
        assert (abi.RECORDS / f"{release}.c").exists(), f"run python -m verify.abi {release}"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "F(int, return, set_add,",
            "F(int, return, x, (void), ()) F(int, return, set_add,",
            "set_add has moved",
        ),
        ("int dtype;\n    int itemsize;", "int itemsize;\n    int dtype;", "dtype has moved"),
        ("    int kind;", "    unsigned kind;", "kind has another type"),
        ("private_[10]", "private_[11]", "pobj_object has another size"),
        ("POBJ_BOXED = 16", "POBJ_BOXED = 32", "POBJ_BOXED has another value"),
        ("_runtime._C_API", "_runtime._API", "the capsule has moved"),
    ],
    ids=["entry", "order", "type", "size", "constant", "capsule"],
)
def test_a_change_of_the_abi_is_noticed(compile_source, tmp_path, old, new, complaint):
    folder = shutil.copytree(CURRENT, tmp_path / "changed")
    for path in folder.glob("*.h"):
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(AssertionError, match=complaint):
        compile_source(abi.RECORDS / "0.2.c", "-fsyntax-only", include=folder)


def test_a_record_of_these_headers_holds_for_them(compile_source, tmp_path):
    (tmp_path / "next.c").write_text(abi.record(CURRENT, "next"))
    compile_source(tmp_path / "next.c", "-fsyntax-only", "-I", abi.RECORDS)


def test_the_table_has_every_function_of_the_header(header):
    prototypes = re.findall(
        r"^POBJ_API (.*?);", (CURRENT / "pyobjpreserve.h").read_text(), re.M | re.S
    )
    table = [name.replace("fn_", "pobj_") for name in header.structs["pobj_table"]]
    assert sorted(map(abi.declared_name, prototypes)) == sorted(table[1:])
    assert header.functions.keys() == {*table[1:], *NOT_IN_THE_TABLE}


def pxd_functions(text):
    lines = re.findall(r"^    (?!ctypedef)(.*\bpobj_\w+\(.*\))", text, re.M)
    return signatures(re.sub(r"\bobject ", "PyObject *", line) for line in lines)


def test_the_pxd_declares_what_the_header_does(header):
    assert pxd_functions(PXD) == signatures(header.functions.values())
    assert set(re.findall(r"\bPOBJ_\w+", PXD)) == set(header.constants)
    structs = dict(re.findall(r"ctypedef struct (\w+):\n((?: {8}.*\n)+)", PXD))
    assert header.structs.keys() <= structs.keys()
    for name in header.structs.keys() - {"pobj_object", "pobj_table"}:  # which are opaque
        members = [line.strip() for line in structs[name].splitlines()]
        assert signatures(members) == signatures(header.structs[name].values()), name


def reference_rows():
    return re.findall(r"^\| `([^|`]*\bpobj_\w+\(.*?)` \|(.*)\|$", REFERENCE, re.M)


def test_the_reference_has_each_result_and_argument_of_the_header(header):
    rows = {abi.declared_name(text): signature(text) for text, _ in reference_rows()}
    assert rows.keys() == header.functions.keys()
    for name, declaration in header.functions.items():
        result, _, arguments = signature(declaration)[:-1].partition("(")
        # It leaves out the type of an argument whose name says enough.
        types = re.split(r",(?![^(]*\))", arguments)
        pattern = ",".join(f" *({re.escape(each.strip())})? *" for each in types)
        assert re.fullmatch(rf"{re.escape(result)}\({pattern}\)", rows[name]), name


def test_the_pxd_and_the_reference_agree_on_which_calls_need_the_interpreter():
    attached = {
        abi.declared_name(text)
        for text, cells in reference_rows()
        if cells.rpartition("|")[2].strip().startswith("Attached")
    }
    assert attached == pxd_functions(PXD.partition('"pyobjpreserve.h":')[2]).keys()


def test_the_reference_names_only_what_the_header_has():
    text = "".join(path.read_text(encoding="utf-8") for path in CURRENT.glob("*.h"))
    words = r"\b(?:pobj|POBJ)_\w+"
    assert set(re.findall(words, REFERENCE)) <= set(re.findall(words, text))
    version = re.search(r"#define POBJ_API_VERSION (\d+)", text)[1]
    assert f"`POBJ_API_VERSION` is {version}." in REFERENCE
