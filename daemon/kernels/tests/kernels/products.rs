use kvlodge_kernels::{
    Activation, Arena, Cpu, Format, Matrix, Norm, Operand, Output, Product, Rows, Update, gated_row,
};

use crate::{Table, check_every_set, dot, random, to_rows, to_table};

pub const FORMATS: [Format; 2] = [Format::Bf16, Format::Int8];

pub fn matrix(cpu: &Cpu, weights: &Table) -> Matrix {
    let shape = [weights.len(), weights[0].len()];
    let mut matrix = Matrix::new(cpu.packing(), shape, &Arena::new(Matrix::bytes(cpu.packing(), shape)).unwrap());
    weights.iter().enumerate().for_each(|(row, values)| matrix.set_row(row, values));
    matrix
}

pub fn operand(cpu: &mut Cpu, inputs: &Table, norm: Option<Norm>) -> Operand {
    let mut operand = Operand::new(cpu.packing(), inputs.len(), inputs[0].len()).unwrap();
    cpu.pack(&to_rows(inputs), 0..inputs.len(), norm, &mut operand);
    operand
}

fn multiply(cpu: &mut Cpu, input: &Operand, rows: usize, weights: &Table) -> Table {
    let (matrix, mut output) = (&matrix(cpu, weights), Rows::new(rows, weights.len()).unwrap());
    cpu.multiply(Product { input, rows, matrix, updates: None }, Output::Replace(&mut output));
    to_table(&output, rows)
}

pub fn product(inputs: &Table, weights: &Table) -> Table {
    inputs.iter().map(|input| weights.iter().map(|weights| dot(input, weights)).collect()).collect()
}

pub fn normalized(inputs: &Table, norm: Norm) -> Table {
    let normalize = |row: &Vec<f32>| {
        let factor = (dot(row, row) / row.len() as f32 + norm.epsilon).sqrt().recip();
        row.iter().zip(norm.gain).map(|(value, gain)| value * factor * gain).collect()
    };
    inputs.iter().map(normalize).collect()
}

pub fn gated(inputs: &Table, gates: &Table, ups: &Table) -> Table {
    let mut gated = product(inputs, gates);
    for (gate, up) in gated.iter_mut().flatten().zip(product(inputs, ups).concat()) {
        *gate = *gate / (1.0 + (-*gate).exp()) * up;
    }
    gated
}

pub fn fused(gates: &Table, ups: &Table) -> Table {
    let mut fused = vec![vec![0.0; gates[0].len()]; gated_row(gates.len() - 1, true) + 1];
    for row in 0..gates.len() {
        fused[gated_row(row, false)] = gates[row].clone();
        fused[gated_row(row, true)] = ups[row].clone();
    }
    fused
}

fn check_product(format: Format, inputs: &Table, weights: &Table) {
    check_every_set(format, &product(inputs, weights), |cpu| {
        let input = operand(cpu, inputs, None);
        multiply(cpu, &input, inputs.len(), weights)
    });
}

#[test]
fn any_shape_is_multiplied() {
    let every_tile = (1..=13).map(|rows| [rows, 33, 37]);
    for [rows, outputs, inputs] in every_tile.chain([[110, 170, 40], [14, 40, 1570]]) {
        for format in FORMATS {
            check_product(format, &random(1, rows, inputs), &random(2, outputs, inputs));
        }
    }
}

#[test]
fn the_largest_sums_of_bytes_do_not_overflow() {
    // Rows with a few equal values in each group, times themselves, reach each of the quantizer's bounds.
    let pattern = |sign: f32, step: usize| (0..64).map(|at| if at % step == 0 { sign } else { 0.0 }).collect();
    let rows: Table =
        [1, 2, 4, 8, 16, 32].into_iter().flat_map(|step| [pattern(1.0, step), pattern(-1.0, step)]).collect();
    check_product(Format::Int8, &rows, &rows);
}

#[test]
fn rows_are_normalised_and_gated() {
    let (inputs, gain, [gates, ups]) =
        (random(1, 15, 45), &random(2, 1, 45)[0], [3, 4].map(|seed| random(seed, 70, 45)));
    let gates: Table = gates.iter().map(|row| row.iter().map(|value| value * 64.0).collect()).collect();
    let down = random(5, 50, 70);
    let normal = normalized(&inputs, Norm { gain, epsilon: 0.1 });
    let (gated, fused) = (gated(&normal, &gates, &ups), fused(&gates, &ups));
    for format in FORMATS {
        check_every_set(format, &product(&gated, &down), |cpu| {
            let (input, matrix) = (&operand(cpu, &inputs, Some(Norm { gain, epsilon: 0.1 })), &matrix(cpu, &fused));
            let mut gated = Operand::new(cpu.packing(), 15, 70).unwrap();
            cpu.multiply(
                Product { input, rows: 15, matrix, updates: None },
                Output::Gate(&mut gated, Activation::Silu),
            );
            multiply(cpu, &gated, 15, &down)
        });
    }
}

#[test]
fn biases_updates_and_earlier_values_are_added() {
    let (inputs, weights, bias, earlier) =
        (random(1, 30, 40), random(2, 50, 40), &random(3, 1, 50)[0], random(4, 30, 50));
    let updates =
        [(3..17, 2), (17..18, 37), (23..30, 8)].map(|(rows, rank)| (rows, random(5, rank, 40), random(6, 50, rank)));
    let mut expected = product(&inputs, &weights);
    let mut add =
        |row: usize, values: &[f32]| expected[row].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    for (row, earlier) in earlier.iter().enumerate() {
        add(row, bias);
        add(row, earlier);
    }
    for (rows, down, up) in &updates {
        let update = product(&product(&inputs, down), up);
        rows.clone().for_each(|row| add(row, &update[row]));
    }
    for format in FORMATS {
        check_every_set(format, &expected, |cpu| {
            let (input, mut main, mut output) =
                (&operand(cpu, &inputs, None), matrix(cpu, &weights), to_rows(&earlier));
            bias.iter().enumerate().for_each(|(row, &bias)| main.set_bias(row, bias));
            let packed = updates
                .each_ref()
                .map(|(rows, down, up)| (rows, Update { down: matrix(cpu, down), up: matrix(cpu, up) }));
            let each = |take: &mut dyn FnMut(_, &Update)| {
                packed.iter().for_each(|(rows, update)| take((*rows).clone(), update))
            };
            let mut reduced = Operand::new(cpu.packing(), 30, 37).unwrap();
            let product = Product { input, rows: 30, matrix: &main, updates: Some((&each, &mut reduced)) };
            cpu.multiply(product, Output::Add(&mut output, 1.0));
            to_table(&output, 30)
        });
    }
}

#[test]
fn a_matrix_gives_its_rows_back() {
    let weights = random(1, 70, 45);
    for format in FORMATS {
        check_every_set(format, &weights, |cpu| {
            let (matrix, mut rows) = (matrix(cpu, &weights), random(2, 70, 45));
            rows.iter_mut().enumerate().for_each(|(row, values)| matrix.row(row, values));
            rows
        });
    }
}
