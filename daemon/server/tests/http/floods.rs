//! Clients that stay within each limit and still misbehave cost bounded memory, and keep no other tenant out.

use std::io::{Read, Write};
use std::net::TcpStream;

use kvlodge_tests::{Response, completion, costly, eventually, merged};
use serde_json::json;

use crate::COMPLETIONS;
use crate::capped::Capped;

fn until_served_again(capped: &Capped) {
    let padded = merged(completion(&[5]), json!({"x": " ".repeat(1 << 20)})).to_string();
    eventually("the tenant's share to be free", || {
        (capped.rude.post(COMPLETIONS, &padded).status == 200).then_some(())
    });
}

#[test]
fn thousands_of_idle_connections_and_slow_senders() {
    let capped = Capped::new();
    let connect = |_| TcpStream::connect(&capped.daemon.address).unwrap();
    let (silent, mut mid_head): (Vec<_>, Vec<_>) = ((0..1000).map(connect).collect(), (0..1000).map(connect).collect());
    mid_head.iter_mut().for_each(|connection| connection.write_all(b"POST /tokenize HTTP/1.1\r\nho").unwrap());
    let mut mid_body: Vec<_> = (0..1000).map(|_| capped.rude.announce("/tokenize", 30_000_000)).collect();
    mid_body.iter_mut().for_each(|connection| connection.write_all(b"{").unwrap());
    capped.is_unharmed_within(128);

    for mut connection in silent {
        connection.set_nonblocking(true).unwrap();
        assert_eq!(eventually("a silent connection to be closed", || connection.read(&mut [0]).ok()), 0);
    }
}

#[test]
fn large_bodies_that_never_end() {
    let (capped, most) = (Capped::new(), vec![b' '; 30 << 20]);
    let stalled = [(); 12].map(|()| {
        let mut connection = capped.rude.open("/tokenize", &format!("content-length: {}", most.len() + 1));
        // A refused one is closed soon after.
        _ = connection.write_all(&most);
        connection
    });
    let refusals = || capped.daemon.logged("request").iter().filter(|line| line["status"] == 429).count();
    eventually("all but four to be refused", || (refusals() >= 8).then_some(()));
    capped.is_unharmed_within(256);
    drop(stalled);
    until_served_again(&capped);
}

#[test]
fn answers_that_are_never_read() {
    let capped = Capped::new();
    let mut unread = Vec::new();
    for _ in 0..20 {
        let connection = capped.rude.begin(COMPLETIONS, costly::echoes(1000));
        match Response::peek_status(&connection) {
            200 => unread.push(connection),
            _ => _ = Response::read(connection).refused(429, "unread answers hold the limit of 128 MiB"),
        }
    }
    assert!((4..=6).contains(&unread.len()), "{} answers are held", unread.len());
    capped.is_unharmed_within(256);
    assert_eq!(Response::read(unread.remove(0)).ok()["choices"].as_array().unwrap().len(), 256);
    drop(unread);
    until_served_again(&capped);
}

#[test]
fn streams_that_are_never_read() {
    let (capped, body) = (Capped::new(), merged(costly::echoes(1000), json!({"stream": true})));
    let unread: Vec<_> = (0..8).map(|_| capped.rude.begin(COMPLETIONS, &body)).collect();
    assert!(unread.iter().all(|connection| Response::peek_status(connection) == 200));
    capped.daemon.until_idle();
    capped.is_unharmed_within(64);
}

#[test]
fn the_largest_stop_list_for_the_most_choices() {
    let capped = Capped::new();
    let body = costly::stop_list().to_string();
    let requests = [(); 3].map(|()| capped.rude.begin(COMPLETIONS, &body));
    capped.is_unharmed_within(192);
    for connection in requests {
        assert_eq!(Response::read(connection).ok()["choices"][255]["text"], "#".repeat(3 * 80));
    }
    capped.is_unharmed_within(192);
}

#[test]
fn large_schemas_count_against_their_tenant_and_ordinary_ones_hardly() {
    let capped = Capped::new();
    let taken = |body, count| {
        let endless = merged(body, json!({"prompt": "a", "max_tokens": null, "stream": true})).to_string();
        let begin = |_| Some(capped.rude.begin(COMPLETIONS, &endless)).filter(|one| Response::peek_status(one) == 200);
        (0..count).map_while(begin).collect::<Vec<_>>()
    };
    let large = taken(costly::large_schema(), 50);
    assert!((4..20).contains(&large.len()), "{} large schemas are held", large.len());
    capped.rude.post(COMPLETIONS, costly::large_schema()).refused(429, "limit of 128 MiB");
    capped.is_unharmed_within(256);
    drop(large);
    capped.daemon.until_idle();

    let person = json!({"type": "object", "properties": {
        "name": {"type": "string"},
        "email": {"type": "string", "format": "email"},
        "born": {"type": "string", "format": "date-time"},
        "height": {"type": "number", "minimum": 0.25, "maximum": 2.75},
    }});
    let people = costly::held_to(json!({"type": "array", "items": person, "minItems": 4000}));
    assert_eq!(taken(merged(people, json!({"n": 1})), 256).len(), 256);
}
