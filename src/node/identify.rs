//! Reads the pages that Identify returns. Offsets are those of the NVMe base specification. Pure.

use super::compare::{Identity, Namespace};
use crate::model::Bytes;
use crate::sys::nvme::Page;

/// The most ids that one page of the namespace list holds.
pub const IDS_IN_A_PAGE: usize = 1024;

fn field<const N: usize>(page: &Page, offset: usize) -> [u8; N] {
    std::array::from_fn(|index| page[offset + index])
}

/// Attaching came with NVMe 1.2, and discovery and administrative controllers have no namespaces.
pub fn attaches_namespaces(controller: &Page) -> bool {
    let version = u32::from_le_bytes(field(controller, 80));
    let does_io = controller[111] <= 1;
    let most_namespaces = u32::from_le_bytes(field(controller, 516));
    version >= 0x0001_0200 && does_io && most_namespaces > 0
}

pub fn namespace_ids(list: &Page) -> Vec<u32> {
    list.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).take_while(|&id| id != 0).collect()
}

/// `None` if the namespace has no capacity, which the kernel too takes to mean that it is not attached.
pub fn namespace(page: &Page) -> Option<Namespace> {
    let blocks = u64::from_le_bytes(field(page, 0));
    let capacity = u64::from_le_bytes(field(page, 8));
    let format = usize::from(page[26] & 0x0f | (page[26] & 0x60) >> 1);
    let block = Bytes(1u64.checked_shl(page[128 + 4 * format + 2].into()).unwrap_or(u64::MAX));
    let identity =
        Identity { nguid: identifier(&page[104..120]), eui: identifier(&page[120..128]), uuid: None };
    (capacity != 0).then_some(Namespace { size: block * blocks, block, identity })
}

/// Adds a namespace's list of identifiers to `identity`. The list wins, as it does in the kernel.
pub fn add_identifiers(identity: &mut Identity, list: &Page) {
    let mut rest = &list[..];
    while let [kind, length @ 1..=u8::MAX, _, _, tail @ ..] = rest
        && let Some((value, next)) = tail.split_at_checked((*length).into())
    {
        match (kind, length) {
            (1, 8) => identity.eui = identifier(value).or(identity.eui),
            (2, 16) => identity.nguid = identifier(value).or(identity.nguid),
            (3, 16) => identity.uuid = identifier(value),
            _ => {}
        }
        rest = next;
    }
}

/// All zeros means that there is none.
fn identifier(bytes: &[u8]) -> Option<u128> {
    Some(bytes.iter().fold(0, |value, &byte| value << 8 | u128::from(byte))).filter(|&value| value != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(fields: &[(usize, &[u8])]) -> Page {
        let mut page = [0; _];
        for (offset, bytes) in fields {
            page[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        page
    }

    #[test]
    fn size_follows_the_format_in_use_even_past_the_sixteenth() {
        for (selector, format) in [(0x01, 1), (0x11, 1), (0x22, 18)] {
            let page =
                page(&[(0, &[3]), (8, &[3]), (26, &[selector]), (130, &[9]), (130 + 4 * format, &[12])]);
            let namespace = namespace(&page).unwrap();
            assert_eq!((namespace.size, namespace.block), (Bytes(3 * 4096), Bytes(4096)));
        }
    }

    #[test]
    fn a_page_of_zeros_is_a_detached_namespace() {
        assert_eq!(namespace(&page(&[])), None);
    }

    #[test]
    fn identifiers_come_from_the_namespace_and_its_list() {
        let mut identity = namespace(&page(&[(8, &[1]), (119, &[0xaa]), (127, &[0xbb])])).unwrap().identity;
        assert_eq!(identity, Identity { nguid: Some(0xaa), eui: Some(0xbb), uuid: None });
        let command_set_then_uuid = page(&[(0, &[4, 1, 0, 0, 0]), (5, &[3, 16, 0, 0]), (23, &[1, 2])]);
        add_identifiers(&mut identity, &command_set_then_uuid);
        assert_eq!(identity, Identity { nguid: Some(0xaa), eui: Some(0xbb), uuid: Some(0x0102) });
    }

    #[test]
    fn nonsense_from_a_controller_is_survived() {
        let page = [0xff; _];
        let mut namespace = namespace(&page).unwrap();
        add_identifiers(&mut namespace.identity, &page);
        assert_eq!(namespace.size, Bytes(u64::MAX));
        assert_eq!(namespace_ids(&page).len(), IDS_IN_A_PAGE);
    }

    #[test]
    fn only_modern_io_controllers_attach_namespaces() {
        let attaches = |minor, kind, most| {
            attaches_namespaces(&page(&[(80, &[0, minor, 1, 0]), (111, &[kind]), (516, &[most])]))
        };
        assert!(attaches(2, 0, 1) && attaches(4, 1, 32));
        assert!(!attaches(1, 0, 1) && !attaches(4, 2, 1) && !attaches(3, 0, 0));
    }
}
