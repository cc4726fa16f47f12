"""Small TensorFlow Lite files, written with LiteRT's own schema, and what its reference kernels make of them."""

import numpy as np
import pytest

pytest.importorskip("tflite")
flatbuffers = pytest.importorskip("flatbuffers")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


def random_like(shape, dtype, seed=0):
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "f":
        return random.normal(size=shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


class File:
    """A model whose activations have the type `dtype`. Tensors are known by their numbers."""

    def __init__(self, dtype):
        self.dtype, self.model = np.dtype(dtype), schema.ModelT()
        self.model.version, self.model.subgraphs = 3, []
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.begin_graph()

    def begin_graph(self):
        self.graph = schema.SubGraphT()
        self.model.subgraphs.append(self.graph)
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []

    def tensor(self, shape, scale=0.05, zero=3, dtype=None, axis=0):
        tensor, dtype = schema.TensorT(), np.dtype(dtype or self.dtype)
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, dtype.name.upper())
        if dtype.kind != "f" and scale is not None:
            grid = tensor.quantization = schema.QuantizationParametersT()
            grid.scale, grid.quantizedDimension = np.ravel(scale).astype(np.float32), axis
            grid.zeroPoint = np.full(len(grid.scale), zero + 128 * (dtype == np.uint8), np.int64)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, **grid):
        self.graph.inputs.append(self.tensor(shape, **grid))
        return self.graph.inputs[-1]

    def constant(self, array, scale=None, zero=0, axis=0):
        array = np.array(array, np.int32) if isinstance(array, list | int) else array
        index, buffer = self.tensor(array.shape, scale, zero, array.dtype, axis), schema.BufferT()
        buffer.data, self.graph.tensors[index].buffer = (
            np.frombuffer(array.tobytes(), np.uint8),
            len(self.model.buffers),
        )
        self.model.buffers.append(buffer)
        return index

    def weights(self, x, shape, axis=0, scale=None):
        """With a bias. Unless a scale is given, int8 filters have one each."""
        count = shape[axis]
        if self.dtype.kind == "f":
            return self.constant(random_like(shape, "f")), self.constant(random_like([count], "f"))
        scale = (
            scale
            or (np.linspace(1, 2, count) if self.dtype == np.int8 else 1.5) * 0.004 / (np.prod(shape) / count) ** 0.5
        )
        levels = np.maximum(random_like(shape, self.dtype), -127 if self.dtype == np.int8 else 0)
        units = np.float32(scale) * self.graph.tensors[x].quantization.scale
        return (
            self.constant(levels, scale, 5 * (self.dtype == np.uint8), axis),
            self.constant(random_like([count], np.int16).astype(np.int32) // 16, units),
        )

    def add(self, kind, inputs, shape, options=None, grid=None, **fields):
        """An operator, whose results are the model's until another is added. A list of shapes is for several."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), list(inputs)
        operator.outputs = [self.tensor(own, **grid or {}) for own in (shape if isinstance(shape, list) else [shape])]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert fields.keys() <= vars(operator.builtinOptions).keys()
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = operator.outputs
        return next(iter(operator.outputs), None)

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def reference(path):
    kernels = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=kernels)

    def run(*inputs):
        for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
            if tuple(port["shape"]) != array.shape:  # Resizing would clear the variables.
                interpreter.resize_tensor_input(port["index"], array.shape, strict=True)
        interpreter.allocate_tensors()
        for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run
