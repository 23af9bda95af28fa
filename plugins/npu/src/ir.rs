//! Writes a graph in OpenVINO's IR, version 11: XML, and a buffer of constants.
//!
//! Only inputs and constants state types and shapes; OpenVINO infers the rest as it reads. Matrices are converted only
//! when the buffer is asked for, so a graph that is in the cache costs no conversion.

use twox_hash::XxHash3_128;

use crate::spec::Matrix;
use crate::{Result, weights};

/// An output of an operation: the operation's number, and the port's.
#[derive(Clone, Copy)]
pub struct Value(usize, usize);

enum Constant<'a> {
    Bytes(Vec<u8>),
    Matrix(Matrix<'a>),
}

#[derive(Default)]
pub struct Graph<'a> {
    operations: Vec<String>,
    edges: String,
    /// Each with its place in the buffer.
    constants: Vec<(std::ops::Range<usize>, Constant<'a>)>,
}

fn list(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

impl<'a> Graph<'a> {
    /// An operation of the first operator set. Its input ports are numbered from 0, and its outputs follow.
    fn operation<const OUTPUTS: usize>(&mut self, kind: &str, attributes: &str, inputs: &[Value]) -> [Value; OUTPUTS] {
        let id = self.operations.len();
        let ports = |tag: &str, first: usize, count: usize| {
            let ports: String =
                (first..first + count).map(|port| format!("<port id=\"{port}\" precision=\"UNSPECIFIED\"/>")).collect();
            if count == 0 { ports } else { format!("<{tag}>{ports}</{tag}>") }
        };
        let ports = ports("input", 0, inputs.len()) + &ports("output", inputs.len(), OUTPUTS);
        let version = if kind == "Swish" { "opset4" } else { "opset1" };
        self.operations.push(format!(
            "<layer id=\"{id}\" name=\"{kind}_{id}\" type=\"{kind}\" version=\"{version}\">\
             <data {attributes}/>{ports}</layer>\n"
        ));
        for (to, Value(from, port)) in inputs.iter().enumerate() {
            self.edges +=
                &format!("<edge from-layer=\"{from}\" from-port=\"{port}\" to-layer=\"{id}\" to-port=\"{to}\"/>\n");
        }
        std::array::from_fn(|output| Value(id, inputs.len() + output))
    }

    fn single(&mut self, kind: &str, attributes: &str, inputs: &[Value]) -> Value {
        self.operation::<1>(kind, attributes, inputs)[0]
    }

    /// Inputs are numbered in the order in which they are made, and so are outputs.
    pub fn input(&mut self, element: &str, shape: &[usize]) -> Value {
        self.single("Parameter", &format!("element_type=\"{element}\" shape=\"{}\"", list(shape)), &[])
    }

    pub fn output(&mut self, value: Value) {
        self.operation::<0>("Result", "", &[value]);
    }

    fn reserve(&mut self, len: usize, constant: Constant<'a>) -> usize {
        let offset = self.constant_bytes().next_multiple_of(64);
        self.constants.push((offset..offset + len, constant));
        offset
    }

    fn constant(&mut self, element: &str, shape: &[usize], offset: usize, len: usize) -> Value {
        let shape = list(shape);
        self.single(
            "Const",
            &format!("element_type=\"{element}\" shape=\"{shape}\" offset=\"{offset}\" size=\"{len}\""),
            &[],
        )
    }

    fn small<T: bytemuck::Pod>(&mut self, element: &str, shape: &[usize], values: &[T]) -> Value {
        let len = size_of_val(values);
        let offset = self.reserve(len, Constant::Bytes(bytemuck::cast_slice(values).to_vec()));
        self.constant(element, shape, offset, len)
    }

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> Value {
        self.small("f32", shape, values)
    }

    fn integers(&mut self, values: &[i64]) -> Value {
        self.small("i64", &[values.len()], values)
    }

    /// `input` times the transpose of `matrix`, which zeros pad to `rows`.
    ///
    /// The compilers know this chain of operations, and keep the weights in 8 bits.
    pub fn project(&mut self, input: Value, matrix: Matrix<'a>, rows: usize) -> Value {
        let (depth, code_bytes) = (matrix.depth, rows * matrix.depth);
        let offset = self.reserve(weights::converted_bytes(rows, depth), Constant::Matrix(matrix));
        let codes = self.constant("i8", &[rows, depth], offset, code_bytes);
        let scales = self.constant("f16", &[rows, 1], offset + code_bytes, 2 * rows);
        let codes = self.convert(codes, "f16");
        let weights = self.apply("Multiply", &[codes, scales]);
        let weights = self.convert(weights, "f32");
        self.matmul(input, weights, true)
    }

    /// An operation on each element, which broadcasts as NumPy does.
    pub fn apply(&mut self, kind: &str, inputs: &[Value]) -> Value {
        self.single(kind, if inputs.len() == 2 { "auto_broadcast=\"numpy\"" } else { "" }, inputs)
    }

    pub fn apply_number(&mut self, kind: &str, input: Value, number: f32) -> Value {
        let number = self.floats(&[1], &[number]);
        self.apply(kind, &[input, number])
    }

    pub fn convert(&mut self, input: Value, element: &str) -> Value {
        self.single("Convert", &format!("destination_type=\"{element}\""), &[input])
    }

    pub fn matmul(&mut self, left: Value, right: Value, transpose_right: bool) -> Value {
        self.single("MatMul", &format!("transpose_a=\"false\" transpose_b=\"{transpose_right}\""), &[left, right])
    }

    /// Reduces the last axis to a size of 1.
    pub fn reduce(&mut self, kind: &str, input: Value) -> Value {
        let axis = self.integers(&[-1]);
        self.single(kind, "keep_dims=\"true\"", &[input, axis])
    }

    pub fn softmax(&mut self, input: Value, axis: usize) -> Value {
        self.single("Softmax", &format!("axis=\"{axis}\""), &[input])
    }

    /// Reshapes to `before`, one axis that takes what is left, and `after`. Where that axis counts the rows of a pass,
    /// graphs for different counts have the same constants.
    pub fn reshape(&mut self, input: Value, before: &[usize], after: &[usize]) -> Value {
        let signed = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(|&size| size as i64));
        let shape = self.integers(&[signed(before), vec![-1], signed(after)].concat());
        self.single("Reshape", "special_zero=\"false\"", &[input, shape])
    }

    pub fn transpose(&mut self, input: Value, order: &[i64]) -> Value {
        let order = self.integers(order);
        self.single("Transpose", "", &[input, order])
    }

    pub fn halves(&mut self, input: Value, axis: i64) -> [Value; 2] {
        let axis = self.small("i64", &[], &[axis]);
        self.operation("Split", "num_splits=\"2\"", &[input, axis])
    }

    pub fn xml(&self) -> String {
        let (layers, edges) = (self.operations.concat(), &self.edges);
        format!(
            "<net name=\"widelane\" version=\"11\">\n<layers>\n{layers}</layers>\n<edges>\n{edges}</edges>\n</net>\n"
        )
    }

    pub fn constant_bytes(&self) -> usize {
        self.constants.last().map_or(0, |(place, _)| place.end)
    }

    /// Fills a buffer of [`constant_bytes`](Self::constant_bytes) zeros.
    pub fn write_constants(&self, buffer: &mut [u8]) -> Result<()> {
        for (place, constant) in &self.constants {
            match constant {
                Constant::Bytes(bytes) => buffer[place.clone()].copy_from_slice(bytes),
                Constant::Matrix(matrix) => weights::convert(matrix, &mut buffer[place.clone()])?,
            }
        }
        Ok(())
    }

    /// A hash of all that the constants are made from.
    pub fn constants_hash(&self) -> u128 {
        let parts = self.constants.iter().flat_map(|(place, constant)| {
            let (ty, bytes) = match constant {
                Constant::Bytes(bytes) => (u32::MAX, bytes.as_slice()),
                Constant::Matrix(matrix) => (matrix.ty.id(), matrix.data),
            };
            [place.end as u128, ty.into(), XxHash3_128::oneshot(bytes)]
        });
        XxHash3_128::oneshot(bytemuck::cast_slice(&Vec::from_iter(parts)))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix<'a>> {
        self.constants.iter().filter_map(|(_, constant)| match constant {
            Constant::Matrix(matrix) => Some(matrix),
            Constant::Bytes(_) => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::TensorType;

    #[test]
    fn the_hash_follows_weights_types_and_small_constants_but_not_the_rows_of_a_pass() {
        let hash = |rows, ty, last_byte, factor| {
            let mut data = [1; 128];
            data[127] = last_byte;
            let mut graph = Graph::default();
            let input = graph.input("f32", &[rows, 32]);
            let product = graph.project(input, Matrix { name: c"w", id: 0, ty, rows: 2, depth: 32, data: &data }, 2);
            graph.apply_number("Multiply", product, factor);
            graph.constants_hash()
        };
        let first = hash(1, TensorType::F16, 1, 2.0);
        assert_eq!(first, hash(64, TensorType::F16, 1, 2.0));
        assert_ne!(first, hash(1, TensorType::BF16, 1, 2.0));
        assert_ne!(first, hash(1, TensorType::F16, 2, 2.0));
        assert_ne!(first, hash(1, TensorType::F16, 1, 3.0));
    }
}
