//! Keeping other sites from using the browser of someone who can reach the console.

use std::net::IpAddr;

use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Uri, header};

use crate::access::Caller;
use crate::server::settings::Settings;

pub fn check(head: &Parts, caller: &Caller, settings: &Settings) -> Result<(), &'static str> {
    let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());

    // A site can point its own name at us, and would then count as the same origin. It cannot get a password so.
    let is_our_name = |name: &str| {
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || settings.is_advertised_as(name)
    };
    if caller.user.is_none() && host.as_ref().is_some_and(|host| !is_our_name(host.host())) {
        return Err(
            "open the console by an IP address, by localhost or by the --advertise name, or run the broker with --acl",
        );
    }

    // Browsers send the first header to secure origins, and the second with every POST. No page can forge either.
    let is_from_our_page = match text("sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => {
            host.is_some()
                && text(header::ORIGIN.as_str())
                    .and_then(|origin| origin.parse::<Uri>().ok()?.into_parts().authority)
                    == host
        }
    };
    if head.method == Method::POST && !is_from_our_page {
        return Err("changes are taken only from the console's own pages");
    }
    Ok(())
}
