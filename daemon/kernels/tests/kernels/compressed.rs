use kvlodge_kernels::{
    Arena, Code, CodedRow, Compression, Cpu, Format, Matrix, Output, Product, Rows, Selection, Set, gated_row,
};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::products::{matrix, operand, product};
use crate::{Table, check_every_set, check_every_set_within, random, to_table};

/// Random codes and scales, and the weights that they stand for.
pub struct Coded {
    compression: Compression,
    pub rows: Vec<(Vec<u8>, Vec<f32>, Vec<u8>)>,
    pub weights: Table,
}

fn value(code: Code, bits: u8) -> f32 {
    let (sign, magnitude) = match code {
        Code::Int4 => return f32::from(bits),
        Code::E2m1 => (bits >> 3, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(bits & 7)]),
        Code::E4m3 if bits & 0x78 == 0 => (bits >> 7, f32::from(bits & 7) / 512.0),
        Code::E4m3 => (bits >> 7, (1.0 + f32::from(bits & 7) / 8.0) * 2f32.powi(i32::from(bits >> 3 & 15) - 7)),
    };
    if sign == 0 { magnitude } else { -magnitude }
}

impl Coded {
    pub fn new(code: Code, span: usize, is_reordered: bool, [outputs, inputs]: [usize; 2]) -> Self {
        let mut random = StdRng::seed_from_u64(span as u64);
        let mut order: Vec<u32> = (0..inputs as u32).collect();
        if is_reordered {
            order.shuffle(&mut random);
        }
        let (mut rows, mut weights) = (Vec::new(), Vec::new());
        for _ in 0..outputs {
            let spans = 0..inputs.div_ceil(span);
            let scales: Vec<f32> = spans.clone().map(|_| f32::from(random.random::<i8>() | 1) / 4096.0).collect();
            let zeros: Vec<u8> = spans.filter(|_| code == Code::Int4).map(|_| random.random_range(0..16)).collect();
            let (mut codes, mut row) = (vec![0; (inputs * code.bits()).div_ceil(8)], vec![0.0; inputs]);
            for (position, input) in order.iter().map(|&input| input as usize).enumerate() {
                let bits = random.random::<u8>() >> (8 - code.bits());
                let bits = if bits & 0x7f == 0x7f { 0 } else { bits };
                codes[input * code.bits() / 8] |= bits << (input * code.bits() % 8);
                let zero = zeros.get(position / span).copied().map_or(0.0, f32::from);
                row[input] = (value(code, bits) - zero) * scales[position / span];
            }
            rows.push((codes, scales, zeros));
            weights.push(row);
        }
        Self { compression: Compression { code, span, order: is_reordered.then_some(order) }, rows, weights }
    }

    fn placed(&self, cpu: &Cpu, outputs: usize, place: impl Fn(usize) -> usize) -> Matrix {
        let shape = [outputs, self.weights[0].len()];
        let arena = Arena::new(self.compression.bytes(shape)).unwrap();
        let mut matrix = Matrix::compressed(cpu.packing(), shape, &self.compression, &arena);
        for (row, (codes, scales, zeros)) in self.rows.iter().enumerate() {
            matrix.set_codes(place(row), CodedRow { codes, scales, zeros });
        }
        matrix
    }

    fn matrix(&self, cpu: &Cpu) -> Matrix {
        self.placed(cpu, self.rows.len(), |row| row)
    }
}

pub fn multiply(cpu: &mut Cpu, inputs: &Table, matrix: &Matrix, outputs: usize) -> Table {
    let (input, mut output) = (&operand(cpu, inputs, None), Rows::new(inputs.len(), outputs).unwrap());
    cpu.multiply(Product { input, rows: inputs.len(), matrix, updates: None }, Output::Replace(&mut output));
    to_table(&output, inputs.len())
}

#[test]
fn any_shape_and_span_is_multiplied() {
    let every_tile = (1..=13).map(|rows| ([rows, 33, 101], 64, rows % 2 == 0));
    let others = [([110, 170, 40], 40, true), ([27, 40, 1570], 128, true), ([4, 8, 16_380], 96, true)];
    for ([rows, outputs, inputs], span, is_reordered) in every_tile.chain(others) {
        for code in Code::ALL {
            let (coded, inputs) = (Coded::new(code, span, is_reordered, [outputs, inputs]), random(1, rows, inputs));
            check_every_set_within(Format::Bf16, &product(&inputs, &coded.weights), 2e-5, |cpu| {
                multiply(cpu, &inputs, &coded.matrix(cpu), outputs)
            });
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_and_among_others() {
    let inputs: Table = random(1, 27, 900).iter().map(|row| row.iter().map(|value| value / 3.0).collect()).collect();
    for (set, code) in Set::ALL.into_iter().flat_map(|set| Code::ALL.map(|code| (set, code))) {
        let cpu = &mut Cpu::new(set, Format::Bf16, 2).or_else(|_| Cpu::emulated(set, Format::Bf16, 2)).unwrap();
        let matrix = Coded::new(code, 128, code == Code::Int4, [40, 900]).matrix(cpu);
        let together = multiply(cpu, &inputs, &matrix, 40);
        for rows in [0..1, 1..3, 3..9, 9..20] {
            assert_eq!(multiply(cpu, &inputs[rows.clone()].to_vec(), &matrix, 40), together[rows], "{set:?} {code:?}");
        }
    }
}

#[test]
fn every_code_is_read_back_exactly() {
    for code in Code::ALL {
        let coded = Coded::new(code, 64, true, [70, 171]);
        let read_back = |cpu: &mut Cpu| {
            let (matrix, mut rows) = (coded.matrix(cpu), random(2, 70, 171));
            rows.iter_mut().enumerate().for_each(|(row, values)| matrix.row(row, values));
            rows
        };
        check_every_set_within(Format::Bf16, &coded.weights, 0.0, read_back);
    }
}

#[test]
fn parts_that_are_stored_differently_make_one_matrix() {
    // The first two alternate, as gates and ups do, and the third shares a group of outputs with the second.
    let (inputs, floats) = (random(1, 15, 96), random(2, 56, 96));
    let coded = [Coded::new(Code::Int4, 32, true, [96, 96]), Coded::new(Code::E4m3, 96, false, [72, 96])];
    let mut weights = vec![Vec::new(); 224];
    for (is_up, coded) in [false, true].into_iter().zip(&coded) {
        coded.weights.iter().enumerate().for_each(|(row, values)| weights[gated_row(row, is_up)] = values.clone());
    }
    weights[168..].clone_from_slice(&floats);
    check_every_set(Format::Bf16, &product(&inputs, &weights), |cpu| {
        let padded = [vec![vec![0.0; 96]; 8], floats.clone()].concat();
        let mut parts = vec![(Selection::of(168..224), matrix(cpu, &padded))];
        for (is_up, coded) in [false, true].into_iter().zip(&coded) {
            let selection = Selection::of((0..coded.rows.len()).map(|row| gated_row(row, is_up)));
            let part = coded.placed(cpu, selection.rows(), |row| selection.row(gated_row(row, is_up)));
            parts.push((selection, part));
        }
        multiply(cpu, &inputs, &Matrix::joined(parts, &Arena::new(0).unwrap()), 224)
    });
}
