//! Reads and writes the records of templates, which are in the state directory, or in a cluster's registry.

use gabion_http::{Failure, Outcome};
use gabion_protocol::template_names::{BASE, INTERPRETER_TEMPLATE, is_template_id};
use gabion_store::Store;

use crate::node::library::Library;
use crate::records::template::Template;
use crate::server::Server;

pub struct Records<'a> {
    pub store: &'a Store,
    pub library: Option<&'a Library>,
    /// The key whose templates these are, or `None` for those that all keys have.
    pub owner: Option<&'a str>,
}

impl Server {
    pub fn templates<'a>(&'a self, owner: Option<&'a str>) -> Records<'a> {
        Records { store: &self.store, library: self.node.as_ref().map(|node| &node.library), owner }
    }
}

impl Records<'_> {
    /// Whether no key may use this name. A cluster reserves the names of the server's own templates, so that a
    /// start from one need not ask the registry whether the key has another.
    pub fn is_reserved(&self, name: &str) -> bool {
        self.library.is_some() && [BASE, INTERPRETER_TEMPLATE].contains(&name)
    }

    pub fn check_name(&self, name: &str) -> Outcome<()> {
        if self.is_reserved(name) {
            return Err(Failure::invalid(format!(
                "in a cluster, the name {name} is the server's; choose another"
            )));
        }
        Ok(())
    }

    /// Reads a template. With `may_be_stale`, the copy that was read last stands in while the registry is down.
    pub fn get(&self, id: &str, may_be_stale: bool) -> Outcome<Option<Template>> {
        let Some(library) = self.library else { return Ok(Template::table(self.store, self.owner).get(id)?) };
        let can_exist = if self.owner.is_some() { is_template_id(id) } else { id == INTERPRETER_TEMPLATE };
        if !can_exist {
            return Ok(None);
        }
        match library.get(self.owner, id) {
            Err(failure) if may_be_stale => library.last_read(self.owner, id).map(Some).ok_or(failure),
            read => read,
        }
    }

    pub fn all(&self) -> Outcome<Vec<Template>> {
        let Some(library) = self.library else { return Ok(Template::table(self.store, self.owner).all()) };
        library.ids(self.owner)?.iter().filter_map(|id| library.get(self.owner, id).transpose()).collect()
    }

    /// Returns the id of each template, with its record if that can be had without asking the registry.
    pub fn census(&self) -> Outcome<Vec<(String, Option<Template>)>> {
        Ok(match self.library {
            Some(library) => {
                let with_record = |id: String| (id.clone(), library.last_read(self.owner, &id));
                library.ids(self.owner)?.into_iter().map(with_record).collect()
            }
            None => self.all()?.into_iter().map(|template| (template.id.clone(), Some(template))).collect(),
        })
    }

    pub fn put(&self, template: &Template) -> Outcome<()> {
        match self.library {
            Some(library) => library.put(self.owner, template),
            None => Ok(Template::table(self.store, self.owner).put(&template.id, template)?),
        }
    }

    pub fn remove(&self, id: &str) -> Outcome<()> {
        match self.library {
            Some(library) => library.remove(self.owner, id),
            None => Ok(Template::table(self.store, self.owner).remove(id)?),
        }
    }
}
