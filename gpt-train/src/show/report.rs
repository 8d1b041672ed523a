//! `--report`: one HTML page that needs no other file and has no script. The template escapes all that it is given.

use anyhow::Result;
use maud::{DOCTYPE, Html, html};
use plotters::prelude::*;

use super::{Score, Verdict};
use crate::corpus::Baselines;
use crate::events::{Evaluation, Planned};
use crate::flags::{TrainFlags, as_flags};

/// How every report starts.
pub const REPORT_START: &str = r#"<!DOCTYPE html><html lang="en"><head><meta name="generator" content="gpt-train">"#;

pub fn report(flags: &TrainFlags, planned: &Planned, evaluations: &[Evaluation]) -> Result<String> {
    let best = evaluations.iter().map(|evaluation| evaluation.val_loss).fold(f64::INFINITY, f64::min);
    let last_step = evaluations.last().map_or(0, |last| last.step);
    let settings = as_flags(&planned.config)?.into_iter().chain(as_flags(&planned.recipe)?);
    let settings = settings.filter(|(flag, _)| flag != "--vocab");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta name="generator" content="gpt-train";
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (flags.out.display()) }
                style { (Html::from_already_escaped_const(include_str!("report.css"))) }
            }
            body {
                h1 { (flags.out.display()) }
                p {
                    (planned.parameters) " parameters, at step " (last_step) " of " (planned.steps) ", on "
                    (planned.train_tokens) " " (planned.unit) "s with " (planned.val_tokens) " held out. "
                    (Verdict::of(evaluations))
                }
                h2 { "Loss" }
                (Html::from_already_escaped(chart(planned, evaluations)?))
                table {
                    tr { th { "on the validation split" } th { "loss" } th { "bits a " (planned.unit) } th { "bits a byte" } th { "perplexity" } }
                    @for score in Score::table(planned.baselines, best) {
                        tr {
                            td { (score.name) }
                            td { (format!("{:.4}", score.nats)) }
                            td { (format!("{:.3}", score.bits())) }
                            td { (format!("{:.3}", planned.bits_per_byte(score.nats))) }
                            td { (format!("{:.2}", score.perplexity())) }
                        }
                    }
                }
                h2 { "Samples" }
                @for Evaluation { step, train_loss, val_loss, samples, .. } in evaluations {
                    details open {
                        summary { (format!("step {step}: training {train_loss:.4}, validation {val_loss:.4}")) }
                        // A browser drops the first new line of a `pre`.
                        @for sample in samples { pre { "\n" (sample) } }
                    }
                }
                h2 { "Settings" }
                pre { (flags.command_line(&[], &[])) }
                ul.settings { @for (flag, value) in settings { li { (flag) " " (value) } } }
            }
        }
    };
    Ok(page.into_string())
}

/// An SVG of both losses by step, with the baselines. None of its text is the user's.
fn chart(planned: &Planned, evaluations: &[Evaluation]) -> Result<String> {
    const FONT: (&str, u32) = ("sans-serif", 17);
    let Baselines { uniform, unigram, bigram } = planned.baselines;
    let losses = || evaluations.iter().flat_map(|it| [it.train_loss, it.val_loss]).chain([uniform, unigram, bigram]);
    // A run that diverges would otherwise flatten the rest.
    let (low, high) = (losses().fold(f64::MAX, f64::min), losses().fold(0.0, f64::max).min(1.5 * uniform));
    let (steps, top) = (planned.steps.max(1), high + 0.2);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (880, 420)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area);
    chart.margin(16).x_label_area_size(44).y_label_area_size(56);
    let mut chart = chart.build_cartesian_2d(0..steps, (low - 0.2).max(0.0)..top)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.07))
        .label_style(FONT)
        .x_desc("step")
        .y_desc(format!("nats a {}", planned.unit))
        .draw()?;

    for (name, loss) in [("uniform", uniform), ("unigram", unigram), ("bigram", bigram)] {
        chart.draw_series(DashedLineSeries::new([(0, loss), (steps, loss)], 6, 5, BLACK.mix(0.45).into()))?;
        chart.draw_series([EmptyElement::at((steps / 2, loss)) + Text::new(name, (0, -16), FONT)])?;
    }
    let curve = |loss: fn(&Evaluation) -> f64| evaluations.iter().map(move |it| (it.step, loss(it).min(top)));
    for (name, color, points) in [
        ("training", RGBColor(0x00, 0x72, 0xb2), curve(|it| it.train_loss)),
        ("validation", RGBColor(0xd5, 0x5e, 0x00), curve(|it| it.val_loss)),
    ] {
        let line = LineSeries::new(points, color.stroke_width(2)).point_size(2);
        chart
            .draw_series(line)?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], color.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(FONT)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
