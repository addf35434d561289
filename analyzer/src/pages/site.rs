//! All that is known of one site.

use memshim_analysis::document::Column::{Figure, Text};
use memshim_analysis::document::{Cell, Document, Part, Section, Table};
use memshim_analysis::site_table::View;
use memshim_analysis::views::site::SiteDetail;
use memshim_analysis::{findings, words};

pub fn page(detail: &SiteDetail<'_>, view: &View<'_>) -> Document {
    let place = detail.place;
    let mut page = vec![Section::new(format!("SITE {}", detail.number), words::line(place))];
    page.extend(findings::describe(detail.findings.iter().copied(), view));

    let shares = detail.shares.iter().map(|share| {
        [
            Cell::id(share.pid),
            share.pool.to_string().into(),
            Cell::bytes(share.at_peak.bytes, share.estimated),
            words::blocks(share.is_sampled, share.at_peak.blocks).map(Cell::count).into(),
            Cell::bytes(share.live.bytes, share.estimated),
            words::blocks(share.is_sampled, share.live.blocks).map(Cell::count).into(),
        ]
    });
    let columns = [
        ("pid", Figure),
        ("pool", Text),
        ("at the peak", Figure),
        ("blocks", Figure),
        ("at the end", Figure),
        ("blocks", Figure),
    ];
    page.push(Section::new("HOLDS", "").table(Table::new(columns, shares)));

    let too_deep = "(outer frames left out: the stack is too deep)";
    let mut stack = Section::new("STACK", "of most of its bytes, outermost call first")
        .remark_if(place.outer_frames_left_out.then(|| too_deep.into()));
    for frame in &place.stack {
        let name = words::fit_end(&frame.qualified_name, 40);
        let line = words::fit_end(&words::frame(&frame.file, frame), 94 - name.chars().count());
        stack.parts.push(Part::Line(format!("{line} in {name}")));
        stack.parts.extend(frame.source.clone().map(Part::Code));
    }
    stack.parts.extend(place.operator.clone().map(Part::Line));
    page.push(stack);
    page
}
