//! One scrape of `/metrics`, whose series all come from the same moment.

use crate::Daemon;

pub(crate) struct Metrics(String);

impl Metrics {
    pub fn of(daemon: &Daemon) -> Self {
        Self(daemon.admin().get("/metrics").text)
    }

    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let (Self(text), start) = (self, format!("{name}{{"));
        let has_labels = |line: &&str| labels.iter().all(|(label, value)| line.contains(&format!("{label}={value:?}")));
        let series = text.lines().filter(|line| line.starts_with(&start)).filter(has_labels);
        let sum = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b);
        sum.unwrap_or_else(|| panic!("no series {name} with {labels:?} in\n{text}"))
    }
}
