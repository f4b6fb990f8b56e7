//! Counters and gauges in Prometheus's text format, written as they come.
//!
//! The library's registry hashes, copies and sorts every series, which takes over half a second for 2,000 tenants.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::rc::Rc;

use prometheus::{Error, Result};

/// Adds a series. Each set of label values must come once.
pub type Setter<const N: usize> = Box<dyn Fn([&str; N], f64)>;

pub struct Exposition {
    /// Every series has this label.
    model_name: Rc<str>,
    families: RefCell<BTreeMap<&'static str, Family>>,
}

struct Family {
    help: &'static str,
    series: Rc<RefCell<String>>,
}

impl Exposition {
    pub fn new(model_name: &str) -> Self {
        Self { model_name: model_name.into(), families: RefCell::default() }
    }

    /// A counter if the name ends as one does, and otherwise a gauge.
    pub fn family<const N: usize>(
        &self,
        name: &'static str,
        help: &'static str,
        labels: [&'static str; N],
    ) -> Result<Setter<N>> {
        let (series, model_name) = (Rc::<RefCell<String>>::default(), self.model_name.clone());
        let earlier = self.families.borrow_mut().insert(name, Family { help, series: series.clone() });
        if earlier.is_some() {
            return Err(Error::AlreadyReg);
        }
        let mut order: [usize; N] = std::array::from_fn(|index| index);
        order.sort_by_key(|index| labels[*index]);
        Ok(Box::new(move |values, value| {
            let text = &mut *series.borrow_mut();
            text.extend([name, "{"]);
            for index in order {
                push_label(text, labels[index], values[index]);
                text.push(',');
            }
            push_label(text, "model_name", &model_name);
            _ = writeln!(text, "}} {value}");
        }))
    }
}

fn push_label(text: &mut String, label: &str, value: &str) {
    text.extend([label, "=\""]);
    for character in value.chars() {
        match character {
            '\\' | '"' => text.extend(['\\', character]),
            '\n' => text.push_str("\\n"),
            _ => text.push(character),
        }
    }
    text.push('"');
}

impl fmt::Display for Exposition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, Family { help, series }) in self.families.borrow().iter() {
            let (kind, series) = (if name.ends_with("_total") { "counter" } else { "gauge" }, series.borrow());
            if !series.is_empty() {
                write!(f, "# HELP {name} {help}\n# TYPE {name} {kind}\n{series}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

    use super::*;

    #[test]
    fn it_writes_what_the_library_writes() {
        let (model, labels) = ("a\"model", ["tenant", "code"]);
        let ours = Exposition::new(model);
        let theirs = Registry::new_custom(None, Some([("model_name".into(), model.into())].into())).unwrap();
        let counters = CounterVec::new(Opts::new("b_total", "Counted."), &labels).unwrap();
        let gauges = GaugeVec::new(Opts::new("a", "Gauged."), &[]).unwrap();
        theirs.register(Box::new(counters.clone())).unwrap();
        theirs.register(Box::new(gauges.clone())).unwrap();

        let count = ours.family("b_total", "Counted.", labels).unwrap();
        for (values, value) in [(["", "200"], 1e21), (["é\\\"\n}", "400"], 0.0)] {
            count(values, value);
            counters.with_label_values(&values).inc_by(value);
        }
        ours.family("a", "Gauged.", []).unwrap()([], 0.25);
        gauges.with_label_values::<&str>(&[]).set(0.25);
        drop(ours.family("unused", "Has no series.", labels).unwrap());
        assert_eq!(ours.to_string(), TextEncoder::new().encode_to_string(&theirs.gather()).unwrap());
        assert!(ours.family("a", "Twice.", []).is_err());
    }
}
