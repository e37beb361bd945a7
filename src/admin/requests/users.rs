//! The Dashboard's pages of users and rights. They show the ACL file, and cannot change it.

use hypergol_remoting::code::request::*;
use hypergol_remoting::headers::OfUser;
use serde_json::{Value, json};

use super::{Call, Served};
use crate::access::User;
use crate::refusal::refuse;

pub(super) fn serve(call: &Call<'_>) -> Served {
    call.caller.check_admin_if_known()?;
    let (code, header) = (call.command.head.code, call.command.fields::<OfUser<'_>>()?);
    let describe = match code {
        AUTH_GET_USER | AUTH_LIST_USER => identity,
        AUTH_GET_ACL | AUTH_LIST_ACL => rights,
        _ => refuse!(REQUEST_CODE_NOT_SUPPORTED, "users and rights change in the broker's --acl file"),
    };
    let Some(users) = call.admin.node.users.load_full() else {
        refuse!(REQUEST_CODE_NOT_SUPPORTED, "the broker has no users, since it runs without --acl");
    };
    if matches!(code, AUTH_LIST_USER | AUTH_LIST_ACL) {
        let mut all: Vec<_> = users.all().collect();
        all.sort_by_key(|user| &user.access_key);
        return call.json(&all.into_iter().map(|user| describe(user)).collect::<Vec<_>>());
    }
    let name =
        header.name.or(header.subject.and_then(|subject| subject.strip_prefix("User:"))).unwrap_or_default();
    match users.get(name) {
        Some(user) => call.json(&describe(user)),
        None => refuse!(INVALID_PARAMETER, "there is no user {name:?}"),
    }
}

fn identity(user: &User) -> Value {
    json!({ "username": user.access_key, "userType": if user.admin { "Super" } else { "Normal" }, "userStatus": "enable" })
}

fn rights(user: &User) -> Value {
    let lists =
        [("Topic", &user.publish, "Pub"), ("Topic", &user.subscribe, "Sub"), ("Group", &user.groups, "Sub")];
    let entries = lists.into_iter().flat_map(|(kind, patterns, action)| {
        patterns.iter().map(move |pattern| {
            json!({ "resource": format!("{kind}:{pattern}"), "actions": [action], "sourceIps": [], "decision": "Allow" })
        })
    });
    let policy = json!({ "policyType": "Custom", "entries": entries.collect::<Value>() });
    json!({ "subject": format!("User:{}", user.access_key), "policies": [policy] })
}
