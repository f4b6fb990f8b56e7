//! Image files that are small, and hold a great deal.

use std::io::Write;
use std::net::TcpListener;

use base64::Engine;
use flate2::write::ZlibEncoder;
use kvlodge_tests::{Manifests, Response, model};
use serde_json::{Value, json};

use crate::CHAT;
use crate::capped::Capped;

fn deflated_zeros(bytes: usize) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&vec![0; bytes]).unwrap();
    encoder.finish().unwrap()
}

/// The data URL of a square grey PNG with these chunks.
fn png(side: u32, chunks: &[(&[u8; 4], &[u8])]) -> String {
    let header = [&side.to_be_bytes()[..], &side.to_be_bytes(), &[8, 0, 0, 0, 0]].concat();
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    for (kind, data) in [&[(b"IHDR", &header[..])][..], chunks, &[(b"IEND", &[][..])]].concat() {
        let (chunk, mut crc) = ([&kind[..], data].concat(), flate2::Crc::new());
        crc.update(&chunk);
        file.extend([&(data.len() as u32).to_be_bytes()[..], &chunk, &crc.sum().to_be_bytes()].concat());
    }
    format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(file))
}

fn showing(urls: &[&str]) -> Value {
    let parts = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}}));
    json!({"max_tokens": 1, "messages": [{"role": "user", "content": Value::from_iter(parts)}]})
}

#[test]
fn bombs_cost_bounded_memory_and_no_url_is_fetched() {
    let mut manifests = Manifests::new(100, json!({"rude": {}, "polite": {}, "also-rude": {}}));
    manifests.model["source"]["path"] = json!(model("HuggingFaceTB/SmolVLM-256M-Instruct"));
    let capped = Capped::start(&manifests);
    let (dot, corrupt) = (deflated_zeros(2), png(9, &[(b"IDAT", b"not deflated")]));
    capped.rude.post(CHAT, showing(&[&png(60_000, &[(b"IDAT", &dot)])])).refused(400, "limit of 50 megapixels");
    capped.rude.post(CHAT, showing(&[&*corrupt; 17])).refused(400, "limit of 16");

    // A corrupt second image ends each request after the first was decoded, and spares the test the vision tower.
    let decode_at_once = |bomb: &str| {
        let begin = |tenant| capped.daemon.tenant(tenant).begin(CHAT, showing(&[bomb, &corrupt]));
        for connection in ["rude", "rude", "also-rude", "also-rude"].map(begin) {
            Response::read(connection).refused(400, "image 2 cannot be used");
        }
    };
    let profile = [&b"name\0\0"[..], &deflated_zeros(200 << 20)[..]].concat();
    decode_at_once(&png(1, &[(b"iCCP", &profile), (b"IDAT", &dot)]));
    capped.is_unharmed_within(160);
    // Each takes 196 MB as grey and as colour.
    decode_at_once(&png(7000, &[(b"IDAT", &deflated_zeros(7000 * 7001))]));
    capped.is_unharmed_within(350);

    let host = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", host.local_addr().unwrap());
    capped.rude.post(CHAT, showing(&[&url])).refused(400, "fetches nothing");
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": {"$ref": url}}});
    capped.rude.post(crate::COMPLETIONS, json!({"prompt": "a", "response_format": format})).refused(400, "schema");
    host.set_nonblocking(true).unwrap();
    assert!(host.accept().is_err());
}
