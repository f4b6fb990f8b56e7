//! Asks the Hugging Face hub which commit a revision means.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;

const PUBLIC_HUB: &str = "https://huggingface.co";
/// A model's policy edits wait behind this, and must be in force within 15 s.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Hub {
    endpoint: Url,
    client: Client,
}

impl Hub {
    pub fn new(endpoint: Option<Url>) -> Result<Self> {
        let endpoint = endpoint.map_or_else(|| Url::parse(PUBLIC_HUB), Ok)?;
        ensure!(matches!(endpoint.scheme(), "http" | "https"), "the hub's address must start with http:// or https://");
        Ok(Self { endpoint, client: Client::builder().timeout(TIMEOUT).build()? })
    }

    pub async fn commit(&self, repo: &str, revision: &str, token: Option<&str>) -> Result<String, String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "models"]).extend(repo.split('/')).extend(["revision", revision]);
        }
        let mut request = self.client.get(url);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let failed = |error: reqwest::Error| {
            format!("cannot ask the hub about {repo}: {:#}", anyhow::Error::from(error.without_url()))
        };
        let response = request.send().await.map_err(failed)?;
        let code = response.headers().get("x-error-code").and_then(|code| code.to_str().ok());
        match (response.status(), code) {
            (_, Some("RevisionNotFound")) => Err(format!("the repository {repo} has no revision {revision}")),
            // The hub does not tell a private repository from a missing one.
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND, _) => Err(match token {
                Some(_) => format!("the repository {repo} was not found at {revision}, or the token may not read it"),
                None => format!("the repository {repo} was not found at {revision}, or it needs a tokenSecretRef"),
            }),
            _ => {
                let Revision { sha } = response.error_for_status().map_err(failed)?.json().await.map_err(failed)?;
                is_commit(&sha).then_some(sha).ok_or_else(|| format!("the hub gave no commit for {repo}"))
            }
        }
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use axum::extract::Path;
    use axum::http::HeaderMap;
    use axum::response::IntoResponse;

    use super::*;

    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

    async fn mock_hub() -> Hub {
        let answer = async |Path((name, revision)): Path<(String, String)>, headers: HeaderMap| {
            let has_token = headers.get("authorization").is_some_and(|value| value == "Bearer hf_secret");
            match (name.as_str(), revision.as_str()) {
                ("private", _) if !has_token => StatusCode::UNAUTHORIZED.into_response(),
                ("down", _) => StatusCode::BAD_GATEWAY.into_response(),
                (_, "main" | "refs/pr/1") => axum::Json(serde_json::json!({"sha": COMMIT})).into_response(),
                _ => (StatusCode::NOT_FOUND, [("x-error-code", "RevisionNotFound")]).into_response(),
            }
        };
        let routes = axum::Router::new().route("/hf/api/models/org/{name}/revision/{rev}", axum::routing::get(answer));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}/hf/", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());
        Hub { endpoint, client: Client::builder().no_proxy().build().unwrap() }
    }

    #[tokio::test]
    async fn resolves_branches_and_names_each_failure() {
        let hub = mock_hub().await;
        assert_eq!(hub.commit("org/open", "refs/pr/1", None).await.unwrap(), COMMIT);
        assert_eq!(hub.commit("org/private", "main", Some("hf_secret")).await.unwrap(), COMMIT);
        assert_eq!(hub.commit("org/down", COMMIT, None).await.unwrap(), COMMIT, "a commit needs no hub");
        for (repo, revision, cause) in [
            ("org/private", "main", "needs a tokenSecretRef"),
            ("org/open", "v9", "has no revision v9"),
            ("org/down", "main", "502"),
        ] {
            let error = hub.commit(repo, revision, None).await.unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
