use kvlodge_kernels::{Arena, Code, CodedRow, Cpu, Format, Levels, Matrix, Set};

use crate::compressed::{Coded, multiply};
use crate::products::product;
use crate::{Table, assert_close, check_every_set_within, dot, random};

fn empty(cpu: &Cpu, weights: &Table, levels: Levels) -> Matrix {
    let shape = [weights.len(), weights[0].len()];
    Matrix::int4(cpu.packing(), shape, levels, &Arena::new(Matrix::int4_bytes(shape)).unwrap())
}

fn searched(cpu: &Cpu, weights: &Table) -> Matrix {
    let mut matrix = empty(cpu, weights, Levels::Bell);
    weights.iter().enumerate().for_each(|(row, values)| matrix.set_int4_row(row, values).unwrap());
    matrix
}

fn read_back(matrix: &Matrix, like: &Table) -> Table {
    let mut rows = like.clone();
    rows.iter_mut().enumerate().for_each(|(row, values)| matrix.row(row, values));
    rows
}

fn emulated() -> Cpu {
    Cpu::emulated(Set::Avx2, Format::Int4, 1).unwrap()
}

fn rounded(weights: &Table) -> Table {
    read_back(&searched(&emulated(), weights), weights)
}

/// Only the rounding of the inputs is left once the weights are read back.
fn check_product(inputs: &Table, weights: &Table, tolerance: f32) {
    let compute = |cpu: &mut Cpu| multiply(cpu, inputs, &searched(cpu, weights), weights.len());
    check_every_set_within(Format::Int4, &product(inputs, &rounded(weights)), tolerance, compute);
}

#[test]
fn any_shape_is_multiplied() {
    let every_tile = (1..=13).map(|rows| [rows, 33, 37]);
    for [rows, outputs, inputs] in every_tile.chain([[110, 170, 40], [2, 40, 1570], [70, 33, 1570]]) {
        check_product(&random(1, rows, inputs), &random(2, outputs, inputs), 0.015);
    }
}

#[test]
fn the_largest_weights_times_the_longest_inputs_do_not_overflow() {
    // Equal values take the greatest level and the greatest offset.
    let rows = vec![vec![1.0; 64], vec![-1.0; 64]];
    check_product(&rows, &rows, 0.015);
    assert_close(&rounded(&rows), &rows, 0.01, "equal weights");
}

#[test]
fn a_row_has_the_same_bits_alone_and_among_others() {
    let (inputs, weights) = (random(1, 27, 900), random(2, 40, 900));
    for set in Set::ALL {
        let cpu = &mut Cpu::new(set, Format::Int4, 2).or_else(|_| Cpu::emulated(set, Format::Int4, 2)).unwrap();
        let matrix = searched(cpu, &weights);
        let together = multiply(cpu, &inputs, &matrix, 40);
        for rows in [0..1, 1..4, 4..9, 9..20] {
            assert_eq!(multiply(cpu, &inputs[rows.clone()].to_vec(), &matrix, 40), together[rows], "{set:?}");
        }
    }
}

#[test]
fn the_search_leaves_a_third_less_error_than_plain_rounding_at_any_size() {
    let sum_of_three = |[a, b, c]: [&Vec<f32>; 3]| (0..a.len()).map(|at| a[at] + b[at] + c[at]).collect::<Vec<_>>();
    let bell: Table = random(1, 300, 320).as_chunks().0.iter().map(|rows| sum_of_three(rows.each_ref())).collect();
    for size in [1e-5, 0.02, 1000.0] {
        let weights: Table = bell.iter().map(|row| row.iter().map(|value| value * size).collect()).collect();
        let (mut plain, exact) = (Vec::new(), weights.concat());
        for group in exact.chunks(32) {
            let scale = group.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
            plain.extend(group.iter().map(|value| (value / scale).round().min(7.0) * scale));
        }
        let error = |rounded: &[f32]| {
            let errors: Vec<f32> = rounded.iter().zip(&exact).map(|(a, b)| a - b).collect();
            dot(&errors, &errors)
        };
        let ratio = error(&rounded(&weights).concat()) / error(&plain);
        assert!(ratio < 0.7, "{ratio} at a size of {size}");
    }
}

#[test]
fn zeros_stay_near_zero_and_what_no_scale_reaches_is_refused() {
    let zeros = vec![vec![0.0; 40]];
    assert!(rounded(&zeros)[0].iter().all(|value| value.abs() < 1e-6));
    for value in [f32::NAN, f32::INFINITY, -1e30, 20_000.0] {
        let row = [vec![0.5; 39], vec![value]].concat();
        assert!(empty(&emulated(), &zeros, Levels::Bell).set_int4_row(0, &row).is_err(), "{value}");
    }
}

#[test]
fn a_checkpoints_codes_are_kept() {
    for (code, span) in [(Code::Int4, 64), (Code::Int4, 171), (Code::E2m1, 32)] {
        // Its scales have 7 bits.
        let (coded, inputs) = (Coded::new(code, span, false, [70, 171]), random(1, 9, 171));
        check_every_set_within(Format::Int4, &product(&inputs, &coded.weights), 0.015, |cpu| {
            let mut matrix = empty(cpu, &coded.weights, Levels::of(code).unwrap());
            for (row, (codes, scales, zeros)) in coded.rows.iter().enumerate() {
                matrix.set_int4_codes(row, CodedRow { codes, scales, zeros }, span).unwrap();
            }
            assert_eq!(read_back(&matrix, &coded.weights), coded.weights);
            multiply(cpu, &inputs, &matrix, 70)
        });
    }
}
