use kvlodge_kernels::{Activation, Choice, Experts, Format, Mixture, MixtureSize, Norm, Routed, Rows};

use crate::products::{FORMATS, fused, gated, matrix, normalized, operand, product};
use crate::{Table, check_every_set, random, to_rows, to_table};

#[test]
fn a_router_gives_each_experts_logit() {
    let (inputs, gain, router) = (random(1, 9, 150), &random(2, 1, 150)[0], random(3, 5, 150));
    let norm = Norm { gain, epsilon: 0.1 };
    check_every_set(Format::Bf16, &product(&normalized(&inputs, norm), &router), |cpu| {
        let mut logits = Rows::new(9, 5).unwrap();
        cpu.router_logits(&to_rows(&inputs), 9, norm, &router.concat(), &mut logits);
        to_table(&logits, 9)
    });
}

#[test]
fn each_row_gets_the_weighted_sum_of_its_own_experts() {
    const ROWS: usize = 110;
    const SCALE: f32 = 0.75;
    let (inputs, earlier) = (random(1, ROWS, 45), random(2, ROWS, 45));
    let weights = |seed: u64, rows, width| (0..5).map(|expert| random(seed + expert, rows, width)).collect();
    let [gates, ups, downs]: [Vec<Table>; 3] = [weights(10, 70, 45), weights(20, 70, 45), weights(30, 45, 70)];
    // Expert 0 gets more rows than a task takes, expert 1 none, and expert 4 one.
    let second = |row: usize| if row == 7 { 4 } else { 2 + row % 2 };
    let choose = |row| [Choice { expert: 0, weight: row as f32 / 200.0 }, Choice { expert: second(row), weight: 0.5 }];
    let choices: Vec<_> = (0..ROWS).flat_map(choose).collect();

    let result = |expert: usize| product(&gated(&inputs, &gates[expert], &ups[expert]), &downs[expert]);
    let results: Vec<Table> = (0..5).map(result).collect();
    let mut expected = earlier.clone();
    for (index, choice) in choices.iter().enumerate() {
        for (sum, value) in expected[index / 2].iter_mut().zip(&results[choice.expert][index / 2]) {
            *sum += SCALE * choice.weight * value;
        }
    }
    for format in FORMATS {
        check_every_set(format, &expected, |cpu| {
            let experts = Experts {
                gate_up: gates.iter().zip(&ups).map(|(gates, ups)| matrix(cpu, &fused(gates, ups))).collect(),
                down: downs.iter().map(|down| matrix(cpu, down)).collect(),
            };
            let size = MixtureSize { experts: 5, choices: choices.len(), hidden: 45, intermediate: 70 };
            let (mut mixture, mut output) = (Mixture::new(cpu.packing(), size).unwrap(), to_rows(&earlier));
            let routed = Routed {
                input: &operand(cpu, &inputs, None),
                choices: &choices,
                top_k: 2,
                activation: Activation::Silu,
            };
            cpu.mix(&mut mixture, &experts, routed, SCALE, &mut output);
            to_table(&output, ROWS)
        });
    }
}
