//! The settings of consumer groups.

use hypergol_remoting::bodies::GroupConfig;
use hypergol_remoting::headers::{DeleteGroup, GetGroup};

use super::{Call, Handled, Next};
use crate::access::Right;
use crate::control::Command;

pub(super) fn get(call: &Call<'_>) -> Handled {
    let name = call.command.fields::<GetGroup<'_>>()?.group;
    call.permit(Right::Group, name)?;
    match call.catalog.group(name) {
        Some(group) => call.succeed_with_json(&GroupConfig {
            group_name: name.to_owned(),
            settings: group.settings.clone(),
        }),
        None => Ok(Next::create(Command::AutoCreateGroup(name.to_owned()))),
    }
}

pub(super) fn update(call: &Call<'_>) -> Handled {
    call.check_creator()?;
    let config = call.json_body()?;
    Ok(Next::ask(Command::UpdateGroup { config, may_change: call.check_admin() }))
}

pub(super) fn delete(call: &Call<'_>) -> Handled {
    call.check_admin()?;
    Ok(Next::ask(Command::DeleteGroup(call.command.fields::<DeleteGroup<'_>>()?.group.to_owned())))
}
