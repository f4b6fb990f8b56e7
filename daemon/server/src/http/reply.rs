//! Sends what an endpoint has prepared: one JSON body, or a stream of events.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use kvlodge_api::{Format, Output, Usage, error_event};
use serde_json::Value;

use super::run::Run;
use super::{ApiError, Record, Result};

pub enum Reply {
    Json(Value),
    Generated { run: Run, format: Box<dyn Format>, stream: bool },
}

impl Reply {
    pub async fn send(self, mut record: Record) -> Response {
        match self {
            Self::Json(body) => {
                record.succeed();
                Json(body).into_response()
            }
            Self::Generated { run, format, stream: true } => stream(run, format, record),
            Self::Generated { run, format, stream: false } => match collect(run, &mut record).await {
                Ok(choices) => whole(format, choices, record.succeed()),
                Err(error) => record.refuse(&error),
            },
        }
    }
}

async fn collect(mut run: Run, record: &mut Record) -> Result<Vec<Output>> {
    let mut choices: Vec<_> = std::iter::repeat_with(Output::default).take(run.choices).collect();
    while let Some(output) = run.next(record).await? {
        choices[output.index].append(output);
    }
    Ok(choices)
}

fn whole(mut format: Box<dyn Format>, choices: Vec<Output>, usage: Usage) -> Response {
    let is_scored = |choice: &Output| !choice.scores.is_empty() || choice.opening.iter().any(|all| !all.is_empty());
    if choices.iter().any(is_scored) {
        // Scores can run to megabytes, and other streams must not wait while those are written out.
        tokio::task::block_in_place(|| format.whole(choices, usage))
    } else {
        format.whole(choices, usage)
    }
}

fn stream(mut run: Run, mut format: Box<dyn Format>, mut record: Record) -> Response {
    let events = async_stream::stream! {
        let last = loop {
            match run.next(&mut record).await {
                Ok(Some(output)) => for event in format.events(output, record.usage) {
                    yield Ok::<_, Infallible>(event);
                },
                Ok(None) => break format.last_events(record.succeed()),
                Err(error) => break vec![failure(record, &error)],
            }
        };
        for event in last {
            yield Ok(event);
        }
    };
    // nginx would otherwise hold tokens back until its buffer is full.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}

fn failure(record: Record, error: &ApiError) -> Event {
    let dialect = record.dialect();
    record.fail(error);
    error_event(error, dialect)
}
