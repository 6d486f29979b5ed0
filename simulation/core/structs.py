"""Classes whose methods Numba compiles.

Numba's own jitclass cannot be cached on disk, and its structref counts references atomically on
every access to a field, which costs more than scheduling does. Here Python owns all the memory,
and compiled code sees an instance as a plain pointer to a row of 8-byte words: a number takes
one, another struct its address, and an array its address and shape.

A subclass annotates its fields and sets them in `__init__`. That and any method marked
`@interpreted` stay Python; the other methods are compiled, and can be called from either side.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import get_annotations, getfile, isfunction
from pathlib import Path
from struct import Struct as Packer
from typing import Annotated, Any, Protocol, TypeVar, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import extending, from_dtype, njit, types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from profiling.costs import attention_model

Ints = Annotated[NDArray[np.int64], np.int64, 1]  # an array field: its dtype and dimensions
Ids = Annotated[NDArray[np.uint32], np.uint32, 1]  # unsigned, so quicker as indices
Floats = Annotated[NDArray[np.float64], np.float64, 1]

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Item = TypeVar("_Item", covariant=True)
_SCALARS = {int: (types.int64, "q"), float: (types.float64, "d"), bool: (types.boolean, "?")}
_WORD = ir.IntType(64)
_jit = partial(njit, error_model="numpy")  # no test for zero before each division
_for_python_callers = _jit(cache=True, nogil=True)
_for_compiled_callers = partial(_jit, no_cpython_wrapper=True, no_cfunc_wrapper=True)
_SHORT_BYTECODE = 400  # A call costs more than such a method. Inlining all doubles compiling.
_classes: dict[str, Any] = {}


def interpreted(method: _Method) -> _Method:
    """Leave a method of a Struct uncompiled."""
    vars(method)["interpreted"] = True
    return method


def inlined(method: _Method) -> _Method:
    """Compile a long method into its callers. It should have few, and run at most steps."""
    vars(method)["inlined"] = True
    return method


def int_record(*names: str) -> np.dtype[Any]:
    """The dtype of a table with these columns of whole numbers."""
    return np.dtype([(name, np.int64) for name in names])


@cache
def _source_digest(folder: Path) -> str:
    """Part of a type's name, as Numba's cache only watches the file of the function called.

    A struct may use the compiled code of its own folder, of the core and of the attention model.
    """
    files = sorted({*folder.rglob("*.py"), *Path(__file__).parent.rglob("*.py")})
    files += sorted(Path(attention_model.__file__).parent.glob("attention*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _Pointer(types.Type):
    """The Numba type of one Struct class."""


class _Field:
    """A field's place among the words, and Python's access to it. A run sets hundreds."""

    type: Any
    dtype: np.dtype[Any]

    def __init__(self, name: str, offset: int, layout: str) -> None:
        self.name, self.offset, self.words = name, offset, len(layout)
        self._packer, self._start = Packer(layout), 8 * offset


class _Number(_Field):
    def __init__(self, name: str, hint: Any, offset: int) -> None:
        self._kind, (self.type, layout) = hint, _SCALARS[hint]
        super().__init__(name, offset, layout)

    def __get__(self, struct: Any, owner: type) -> Any:
        return self._packer.unpack_from(struct._words, self._start)[0]

    def __set__(self, struct: Any, value: Any) -> None:
        self._packer.pack_into(struct._words, self._start, self._kind(value))


class _Link(_Field):
    """To another struct. Python finds this and an array in the instance's dictionary."""

    def __init__(self, name: str, hint: Any, offset: int) -> None:
        self.type = hint._numba_type_
        super().__init__(name, offset, "q")

    def __set__(self, struct: Any, value: "Struct") -> None:
        self._packer.pack_into(struct._words, self._start, value._address)
        struct.__dict__[self.name] = value


class _Array(_Field):
    """Of numbers, of records, or of the addresses of a list of structs."""

    def __init__(self, name: str, hint: Any, offset: int) -> None:
        self._is_list = get_origin(hint) is list
        dtype, ndim = (np.int64, 1) if self._is_list else hint.__metadata__
        self.dtype = np.dtype(dtype)
        item = get_args(hint)[0]._numba_type_ if self._is_list else from_dtype(self.dtype)
        self.type = types.Array(item, ndim, "C")
        super().__init__(name, offset, "q" * (1 + ndim))

    def __set__(self, struct: Any, value: Any) -> None:
        memory = value
        if self._is_list:
            memory = np.array([item._address for item in value], np.int64)
            struct.__dict__[f"_{self.name}_addresses"] = memory  # keeps it alive
        if memory.dtype != self.dtype or memory.ndim != self.words - 1:
            raise TypeError(f"{self.name} must be {self.type}.")
        if not memory.flags.c_contiguous:
            raise TypeError(f"{self.name} must be contiguous.")
        self._packer.pack_into(struct._words, self._start, memory.ctypes.data, *memory.shape)
        struct.__dict__[self.name] = value


def _field(name: str, hint: Any, offset: int) -> _Field:
    if hint in _SCALARS:
        return _Number(name, hint, offset)
    return (_Array if get_origin(hint) in (list, Annotated) else _Link)(name, hint, offset)


class Struct:
    """The base class. Numbers start as 0; every other field must be set before a compiled call."""

    _numba_type_: Any
    _fields: dict[str, _Field]
    _methods: dict[str, Any]
    _size: int
    _words: NDArray[np.int64]
    _address: int

    def __init_subclass__(cls) -> None:
        cls._numba_type_ = _Pointer(f"{cls.__name__}_{_source_digest(Path(getfile(cls)).parent)}")
        _classes[cls._numba_type_.name] = cls
        cls._fields, cls._methods, cls._size = {}, {}, 0
        for name, method in list(vars(cls).items()):
            if isfunction(method) and name != "__init__" and "interpreted" not in vars(method):
                is_short = len(method.__code__.co_code) <= _SHORT_BYTECODE
                inline = is_short or "inlined" in vars(method)
                cls._methods[name] = _for_compiled_callers(forceinline=inline)(method)
                setattr(cls, name, _for_python_callers(method))
                _declare_method(name)
        for name, hint in get_annotations(cls).items():
            cls._fields[name] = field = _field(name, hint, cls._size)
            cls._size += field.words
            setattr(cls, name, field)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        struct = super().__new__(cls)
        struct._words = np.zeros(cls._size, np.int64)
        struct._address = struct._words.ctypes.data
        return struct


class Listed(Protocol[_Item]):
    @property
    def items(self) -> Sequence[_Item]: ...


def listed(structs: Sequence[Any]) -> Listed[Any]:
    """Structs of one class, as an argument. A method is compiled for each class that it gets."""
    classes: set[Any] = {type(struct) for struct in structs}
    holder = _holder_of(*classes)()
    holder.items = list(structs)
    return holder


@cache
def _holder_of(item: Any) -> Any:
    body = {"__annotations__": {"items": list[item]}, "__module__": __name__}
    return type(f"Listed_{item._numba_type_.name}", (Struct,), body)


@cache
def _declare_method(name: str) -> None:
    @extending.lower_builtin((_Pointer, name), _Pointer, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        method = types.Dispatcher(_classes[signature.args[0].name]._methods[name])
        function = context.get_function(method, signature)
        context.add_linking_libs(function.libs)
        return function(builder, args)


@extending.register_model(_Pointer)
class _PointerModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Any) -> None:
        super().__init__(manager, pointer, _WORD.as_pointer())


@extending.unbox(_Pointer)
def _unbox(pointer: Any, struct: Any, c: Any) -> Any:
    boxed = c.pyapi.object_getattr_string(struct, "_address")
    address = c.pyapi.long_as_voidptr(boxed)
    c.pyapi.decref(boxed)
    return extending.NativeValue(c.builder.bitcast(address, _WORD.as_pointer()))


@extending.infer_getattr
class _Attributes(AttributeTemplate):
    key = _Pointer

    def generic_resolve(self, pointer: Any, name: str) -> Any:
        cls = _classes[pointer.name]
        if name not in cls._methods:
            return cls._fields[name].type if name in cls._fields else None

        class Call(AbstractTemplate):
            key = _Pointer, name

            def generic(self, args: Any, keywords: Any) -> Any:
                # One compiled version serves constants and narrow integers too.
                wide = (types.int64 if isinstance(arg, types.Integer) else arg for arg in args)
                method = types.Dispatcher(cls._methods[name])
                return method.get_call_type(self.context, (pointer, *wide), keywords).as_method()

        return types.BoundFunction(Call, pointer)


def _locate(context: Any, builder: Any, struct: Any, offset: int, held: Any) -> Any:
    word = builder.gep(struct, [_WORD(offset)])
    return builder.bitcast(word, context.get_data_type(held).as_pointer())


@extending.lower_getattr_generic(_Pointer)
def _load(context: Any, builder: Any, pointer: Any, struct: Any, name: str) -> Any:
    field = _classes[pointer.name]._fields[name]

    def read(word: int, held: Any) -> Any:
        place = _locate(context, builder, struct, field.offset + word, held)
        if isinstance(field, _Number):
            return context.unpack_value(builder, held, place)
        # Compiled code never replaces an array or a struct, so loops need not load it again.
        value = builder.load(place)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if not isinstance(field.type, types.Array):
        return read(0, field.type)
    shape = [read(word, types.int64) for word in range(1, field.words)]
    strides = [_WORD(field.dtype.itemsize)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(field.type)(context, builder)
    data = builder.inttoptr(read(0, types.int64), array.data.type)
    populate_array(array, data, shape, strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@extending.lower_setattr_generic(_Pointer)
def _store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    field = _classes[signature.args[0].name]._fields[name]
    if not isinstance(field, _Number):
        raise TypeError(f"Compiled code can only assign numbers, and {name} is not one.")
    value = context.cast(builder, args[1], signature.args[1], field.type)
    place = _locate(context, builder, args[0], field.offset, field.type)
    context.pack_value(builder, field.type, value, place)
